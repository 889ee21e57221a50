"""What the settings that llama.cpp ignores do to a user, from the proof's run with their true values."""

from ...formats.mapped import TOKEN_TYPES, IgnoredSetting, MappedModel
from ...formats.report import Limit
from ...measure.metrics import predicts_prose
from ..effects import MATERIAL_COSINE, MATERIAL_KL, MATERIAL_SCORE, has_random_weights
from .comparison import Comparison
from .distance import Distance
from .plan import ProofPlan

# A chat or a document of this many tokens is ordinary use.
ORDINARY_TOKENS = 8192


def limit_of(setting: IgnoredSetting, model: MappedModel, comparison: Comparison, plan: ProofPlan) -> Limit:
    sentences = [setting.description]
    if setting.agrees_up_to:
        sentences.append(f"The two agree on inputs of up to {setting.agrees_up_to:,} tokens.")
    if setting.agrees_up_to >= min(ORDINARY_TOKENS, model.setting("context_length", ORDINARY_TOKENS)):
        return Limit(name=setting.name, description=" ".join(sentences))
    effect, is_material = _effect(comparison.true, far=setting.agrees_up_to >= plan.tokens)
    cause = "This gives" if len(comparison.ignored) == 1 else "This and the other settings give"
    sentences.append(f"{cause} {effect}.")
    predicts = comparison.perplexity and predicts_prose(comparison.perplexity, model.embedding_rows)
    is_material = is_material and bool(predicts or not has_random_weights(model))
    return Limit(
        name=setting.name, description=" ".join(sentences), ordinary=is_material, material=is_material
    )


def unmeasured_limits(model: MappedModel) -> tuple[Limit, ...]:
    """Where the proof does not run. Every pair of texts meets the token types, so those need no measuring."""
    limits = []
    for limit in model.limits:
        is_material = limit.name == TOKEN_TYPES and not has_random_weights(model)
        limits.append(limit.model_copy(update={"ordinary": is_material, "material": is_material}))
    return tuple(limits)


def _effect(distance: Distance, *, far: bool) -> tuple[str, bool]:
    """In words, and whether it is material. With `far`, only positions past the prose show the setting."""
    figures = distance.figures
    if far:
        if "far_kl" not in figures:
            return "an effect on longer inputs that was not measured", True
        return f"a mean KL of {figures['far_kl']:.2g} at far positions", not figures["far_kl"] <= MATERIAL_KL
    if "cosine" in figures:
        return distance.text, not figures["cosine"] >= MATERIAL_COSINE
    if "score_difference" in figures:
        return distance.text, not figures["score_difference"] <= MATERIAL_SCORE
    kl = max(figures["kl"], figures.get("chat_kl", 0), distance.late_kl)
    return f"a mean KL of up to {kl:.2g} in prose and chats", not kl <= MATERIAL_KL
