"""Registers timm's architectures at sizes that train in milliseconds and have checkpoints small enough to store."""

from timm.models import Beit, Eva, SwinTransformerV2, VisionTransformer, VisionTransformerDistilled, register_model

WIDTH = {"img_size": 32, "patch_size": 4, "embed_dim": 16}
ONE_BLOCK = WIDTH | {"depth": 1, "num_heads": 2}


class TiedVit(VisionTransformer):
    """Calls a layer, and also reads its weight."""

    def forward_features(self, images, **options):
        return super().forward_features(images, **options) @ self.blocks[0].attn.proj.weight


def build_model(model_class, arguments, num_classes, **_timm_arguments):
    model = model_class(num_classes=num_classes, **arguments)
    model.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "input_size": (3, 32, 32)}
    return model


@register_model
def tiny_eva(**options):
    return build_model(Eva, ONE_BLOCK | {"use_rot_pos_emb": True}, **options)


@register_model
def tiny_beit(**options):
    return build_model(Beit, ONE_BLOCK | {"use_rel_pos_bias": True}, **options)


@register_model
def tiny_swinv2(**options):
    return build_model(SwinTransformerV2, WIDTH | {"depths": (1,), "num_heads": (2,), "window_size": 4}, **options)


@register_model
def tiny_distilled_deit(**options):
    return build_model(VisionTransformerDistilled, ONE_BLOCK, **options)


@register_model
def tiny_tied_vit(**options):
    return build_model(TiedVit, ONE_BLOCK, **options)
