"""Encodes test images in the file formats that fastdet reads or rejects by name."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image, ImageCms, PngImagePlugin

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123456\n"
LOSSY_JXL = {"lossless": False, "distance": 1.0}


def encode_image(image, file_format, **options):
    if file_format == "JXL":
        return bytes(imagecodecs.jpegxl_encode(np.asarray(image), effort=1, **options))
    file = io.BytesIO()
    if file_format == "HEIF":
        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, file_format, **options)
    return file.getvalue()


def transcode_jpeg(jpeg):
    return bytes(imagecodecs.jpegxl_encode_jpeg(jpeg))


def insert_png_chunk(png, chunk_type, body, offset=33):
    chunk = struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))
    return png[:offset] + chunk + png[offset:]


def create_icc_profile(transfer, *, has_cicp_tag=True):
    """Takes the profile that libjxl writes for BT.2100 primaries. Its description names PQ or HLG too."""
    encoded = imagecodecs.jpegxl_encode(np.zeros((8, 8, 3), np.uint8), primaries=9, transfer=transfer)
    profile = imagecodecs.jpegxl_info(encoded)["iccprofile"]
    return profile if has_cicp_tag else profile.replace(b"cicp", b"xxxx")


def encode_with_transfer(image, transfer):
    """Returns, by file name, each way in which a container signals these H.273 transfer characteristics."""
    profile, png = create_icc_profile(transfer), encode_image(image, "PNG")
    return {
        "cicp.png": insert_png_chunk(png, b"cICP", bytes([9, transfer, 0, 1])),
        "cicp-rgba.png": insert_png_chunk(
            encode_image(image.convert("RGBA"), "PNG"), b"cICP", bytes([9, transfer, 0, 1])
        ),
        "nclx.avif": bytes(imagecodecs.avif_encode(np.asarray(image), 60, speed=10, primaries=9, transfer=transfer)),
        "nclx.heic": encode_image(image, "HEIF", color_primaries=9, transfer_characteristics=transfer),
        "lossless.jxl": encode_image(image, "JXL", primaries=9, transfer=transfer),
        "lossy.jxl": encode_image(image, "JXL", primaries=9, transfer=transfer, **LOSSY_JXL),
        "icc.jxl": encode_image(image, "JXL", iccprofile=profile),
        "icc-lossy.jxl": encode_image(image, "JXL", iccprofile=profile, **LOSSY_JXL),
        "transcoded.jxl": transcode_jpeg(encode_image(image, "JPEG", icc_profile=profile)),
        "description.jpg": encode_image(image, "JPEG", icc_profile=create_icc_profile(transfer, has_cicp_tag=False)),
        **{
            f"icc.{file_format.lower()}": encode_image(image, file_format, icc_profile=profile)
            for file_format in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF")
        },
    }


def encode_raw_files(thumbnail):
    """Returns files with the first IFD or the signature of each raw format. They hold no sensor data."""
    tiff = encode_image(thumbnail, "TIFF")
    ifd_offset = struct.pack("<I", len(tiff))
    return {
        "a.dng": encode_image(thumbnail, "TIFF", tiffinfo={50706: b"\1\4\0\0"}),
        "a.nef": encode_image(thumbnail, "TIFF", tiffinfo={254: 1, 330: 8}),
        "preview.tif": encode_image(thumbnail, "TIFF", tiffinfo={254: 1}, save_all=True, append_images=[thumbnail]),
        "a.cr2": tiff[:4] + ifd_offset + b"CR\2\0" + tiff[12:] + tiff[8:],
        "a.cr3": b"\0\0\0\x18ftypcrx " + bytes(64),
        "a.raf": b"FUJIFILMCCD-RAW 0201" + encode_image(thumbnail, "JPEG"),
    }


def encode_supported_files(create_image):
    """Returns, by file name, a different image from `create_image()` in each supported format and variant."""
    exif, workflow = Image.Exif(), PngImagePlugin.PngInfo()
    exif[274] = 6
    workflow.add_text("workflow", "x" * 2_000_000, zip=True)
    workflow.add_itxt("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    variants = {
        "plain.png": ("RGB", "PNG", {}),
        "rotated.png": ("RGB", "PNG", {"exif": exif}),
        "metadata.png": ("RGB", "PNG", {"pnginfo": workflow, "icc_profile": srgb + bytes(2_000_000)}),
        "palette.png": ("P", "PNG", {"transparency": 0, "pnginfo": workflow}),
        "gray.png": ("L", "PNG", {}),
        "q96.jpg": ("RGB", "JPEG", {"quality": 96, "subsampling": "4:4:4", "icc_profile": srgb}),
        "q75.jpg": ("RGB", "JPEG", {"quality": 75}),
        "rotated.jpg": ("RGB", "JPEG", {"quality": 40, "exif": exif}),
        "progressive.jpg": ("RGB", "JPEG", {"quality": 88, "progressive": True}),
        "gray.jpg": ("L", "JPEG", {}),
        "cmyk.jpg": ("CMYK", "JPEG", {}),
        "lossy.webp": ("RGB", "WEBP", {}),
        "lossless.webp": ("RGB", "WEBP", {"lossless": True}),
        "lossy.avif": ("RGB", "AVIF", {"speed": 10}),
        "phone.heic": ("RGB", "HEIF", {}),
        "plain.tiff": ("RGB", "TIFF", {}),
        "plain.bmp": ("RGB", "BMP", {}),
        "palette.gif": ("RGB", "GIF", {}),
        "lossless.jxl": ("RGB", "JXL", {}),
        "alpha.jxl": ("LA", "JXL", {}),
        "lossy.jxl": ("RGB", "JXL", LOSSY_JXL),
    }
    files = {
        name: encode_image(create_image().convert(mode), file_format, **options)
        for name, (mode, file_format, options) in variants.items()
    }
    files["10-bit.jxl"] = encode_image(np.asarray(create_image(), np.uint16) * 4, "JXL", bitspersample=10)
    for mode in "RGB", "L":
        files[f"transcoded-{mode}.jxl"] = transcode_jpeg(encode_image(create_image().convert(mode), "JPEG"))
    return files
