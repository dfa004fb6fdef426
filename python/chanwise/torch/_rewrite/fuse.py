"""Turns a trained model into one for inference, with fewer passes over its activations."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from chanwise.torch._rewrite.every_path import at
from chanwise.torch._rewrite.layers import CONVS, copy_of, is_depthwise, is_norm, swap
from chanwise.torch._rewrite.merging import Image, images_in
from chanwise.torch._rewrite.nodes import is_addition, layer_of
from chanwise.torch._rewrite.rules import Branch, Join, branches_of
from chanwise.torch._rewrite.shortcut import Plan, add_shortcuts, remove_shortcuts
from chanwise.torch._rewrite.swapping import Swaps
from chanwise.torch._stored import add_folds, keep_layout, layout_of


def fuse(model: nn.Module, example: Any = None, *, verbose: bool = False) -> nn.Module:
    """A copy of the model for inference, with batch norms folded, parallel filters merged where that is faster,
    residuals and activations moved into the convolutions beside them, and layer norms and gates on chanwise's kernels.
    It keeps its class and its code.

    Args:
        model: On the device and in the type that it will run with. It is left as it was.
        example: Its input, or a tuple of its arguments. A copy of the model then runs once, under the caller's
            autocast, so that merges are judged on the real shapes and not on typical ones.
        verbose: Prints what was done, and what was left and why.
    """
    with torch.inference_mode(False), torch.no_grad():
        model = copy_of(model)
        remove_shortcuts(model)
        if model.training:  # otherwise, a layer that is still in training mode is so on purpose
            model.eval()
        images = {} if example is None else images_in(model, example)
        layout, swaps = layout_of(model), Swaps(model, images)
        swap(model, swaps.new)
        add_folds(model, layout, swaps.branches, swaps.uses.names)
        keep_layout(model, layout)
        images = {swaps.new.get(layer, layer): image for layer, image in images.items()}
        plans = add_shortcuts(model, images)
        if verbose:
            print("\n".join(_report(model, swaps, plans, images)) or "Nothing to fuse.")
    return model


def _report(
    model: nn.Module, swaps: Swaps, plans: Mapping[nn.Module, Plan], images: Mapping[nn.Module, Image]
) -> Iterator[str]:
    """A line for each convolution that took something, each norm that stays, and each sum or activation that does."""
    names = {module: name for name, module in model.named_modules()}
    done: dict[nn.Module, list[str]] = {}
    for branch in swaps.branches:
        if (layer := swaps.new.get(branch.filter.layer)) is not None or "apart" in branch.story:
            done[layer or branch.filter.layer] = [branch.story, *_norms_of(branch)]
    joined = set()
    for join in {
        join.convs[-1].meta["layer"]: join for plan in [*plans.values()][::-1] for join in plan.joins if join.convs
    }.values():
        joined |= set(map(layer_of, join.nodes)) | {node.meta["place"] for node in join.nodes}
        for branch in branches_of(join, images):
            parts = done.setdefault(branch.filter.layer, [branch.story])
            parts[0] = branch.story if len(branch.terms) > 1 else parts[0]
            parts += _norms_of(branch)
        parts += _epilogue_of(join)

    reasons = dict(swaps.reasons)
    others: dict[str, None] = {}
    streamed = {}
    for one in (one for plan in [*plans.values()][::-1] for one in plan.passes):
        if isinstance(conv := layer_of(one.nodes[0]), CONVS):
            streamed[conv] = one.story
        elif one.story:
            others[f"The {one.story}{at(one.nodes[-1].meta['place'])}: one pass"] = None
    for conv, story in streamed.items():
        done.setdefault(conv, ["x".join(map(str, conv.kernel_size))]).append(story)
    for module, plan in plans.items():
        if plan.failure and any(isinstance(one, CONVS) and is_depthwise(one) for one in module.children()):
            others[f"{names[module] or 'The model'}: keeps its residuals and activations, since {plan.failure}"] = None
        for node, reason in plan.reasons.items():
            if (layer := layer_of(node)) is not None:
                reasons.setdefault(layer, (reason, node.meta["place"]))
            elif node.meta["place"] not in joined:
                others[
                    f"The {'sum' if is_addition(node) else 'activation'}{at(node.meta['place'])}: left, since {reason}"
                ] = None
    for module, name in names.items():
        if module in done:
            story, *parts = done[module]
            yield f"{name}: {story}{', with ' * bool(parts)}{', '.join(parts)}"
        elif module not in joined and (module in reasons or is_norm(module)):
            obstacle = swaps.uses.obstacles.get(module, "is not called by any code that was followed")
            reason, place = reasons.get(module, (f"it {obstacle}", ""))
            yield f"{name}{at(place)}: left, since {reason}"
    yield from others


def _norms_of(branch: Branch) -> list[str]:
    count = len({norm for term in branch.terms for norm, _ in term.norms})
    before = ["the norm before it"] * any(term.norm_before for term in branch.terms)
    return before + ([] if not count else ["norm"] if count == 1 else [f"{count} norms"])


def _epilogue_of(join: Join) -> list[str]:
    return ["residual"] * bool(join.addends) + [join.activation] * (join.activation != "identity")
