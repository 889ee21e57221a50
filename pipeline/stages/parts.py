"""A release lacks no part of the model that the user did not leave out."""

from ...convert.checkpoint.parts import has_prediction_layers, hears
from ...core.errors import SourceError, UsageError
from ...formats.mapped import PREDICTION_LAYERS, MappedModel
from ...recipes.schema import OWN_DRAFT
from ..gguf_source import PROJECTOR, left_beside
from ..model_card import takes_sound
from ..request import Request

NO_AUDIO = "These files take no audio: the model's audio encoder was left out."
NO_PREDICTION = (
    "The model's layers for multi-token prediction were left out. Its answers are the same without them."
)


def left_out_parts(request: Request, model: MappedModel) -> tuple[str, ...]:
    """A sentence for each. Refuses a part that cannot be made. The projector has a stage of its own."""
    if request.options.adapter_only:
        return ()
    recipe, source = request.recipe, request.checkpoint.origin.id
    _require_clear_companions(request)
    sentences = []
    if hears(request.checkpoint.files) and not takes_sound(request.checkpoint.files, recipe):
        if not recipe.text_only and "audio" not in recipe.leave_out:
            raise SourceError(
                f"{source} has an audio encoder, which ggufpress cannot convert and prove.",
                "To build the model without it, pass --leave-out audio.",
            )
        sentences.append(NO_AUDIO)
    is_mapped = bool(model.setting(PREDICTION_LAYERS))
    if recipe.draft == OWN_DRAFT and not is_mapped:
        raise UsageError(f"{source} has no prediction layers that llama.cpp can run.", "Name another draft.")
    # A GGUF source has what it has, perhaps in a draft beside it.
    may_lack_them = model.kind == "causal" and not request.checkpoint.gguf
    if is_mapped or (may_lack_them and has_prediction_layers(request.checkpoint.files)):
        if "prediction_layers" in recipe.leave_out:
            sentences.append(NO_PREDICTION)
        elif not is_mapped:
            cause = f"{source} has layers for multi-token prediction, which ggufpress cannot convert."
            if model.unfit_prediction:
                cause = (
                    f"The layers of {source} for multi-token prediction have other sizes than the model, as "
                    f"happens in pruning, and llama.cpp has no place for those. {model.unfit_prediction}"
                )
            raise SourceError(
                cause,
                "To build the model without them, pass --leave-out prediction_layers.",
            )
    return tuple(sentences)


def _require_clear_companions(request: Request) -> None:
    checkpoint, recipe = request.checkpoint, request.recipe
    for kind, name in left_beside(checkpoint.gguf).items() if checkpoint.gguf else ():
        if kind == PROJECTOR:
            # A checkpoint says itself whether the model has one.
            option, is_settled = "--text-only", bool(recipe.text_only or checkpoint.beside)
        else:
            option, is_settled = "--leave-out drafts", bool("drafts" in recipe.leave_out or recipe.draft)
        if not is_settled and kind not in checkpoint.companions:
            raise UsageError(
                f"{name} lies beside the source, and its name does not say that it is this model's.",
                f"If it is, name it after {checkpoint.name}. If it is not, move it, or pass {option}.",
            )


def as_chosen(request: Request, model: MappedModel) -> MappedModel:
    if "prediction_layers" in request.recipe.leave_out or request.recipe.draft == OWN_DRAFT:
        return model.without_prediction_layers()
    return model
