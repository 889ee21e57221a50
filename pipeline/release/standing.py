"""What a command may do to the files that already stand in a place.

A command changes only what it names, and nothing is replaced by something made otherwise unless the user
asked for that. A new option asks, and so does an edit of the recipe. Leaving an option out does not.

Each quant has its own calibration, rounding and split, so it can stay as it was made beside others. All other
settings, such as the name and the template, hold for a whole release. A command that disagrees on them stops.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ...core import events
from ...core.digests import digest_of
from ...core.errors import UsageError
from ...formats.manifest import FileEntry, Settings
from ..request import Request
from .artifact import VOCABULARY, Artifact, find_artifact, wanted_artifacts, with_ggml_rounding
from .inputs import file_inputs, has_same_matrix, matrix_inputs, matrix_inputs_of, without_rounding
from .settings import (
    SPLIT_SIZE,
    command_values,
    in_words,
    recipe_identity,
    recipe_values,
    shapes_matrix,
    stated_keys,
)
from .stored import Release

# Inputs that no setting of a whole release can change.
NOT_OF_THE_HEADER = {
    "header_stage",
    "tensors_stage",
    "imatrix_stage",
    "published_text",
    "layout",
    "calibration_format",
}
REMAKE = "pass --remake to make the files again with this command's settings"


@dataclass(frozen=True)
class Disagreement:
    """The keys in which a command differs from a standing file, though no edit of the recipe asks for it.

    The file was made with options that the command has `omitted`. The command's own options are `imposed`.
    """

    made_with: Mapping[str, str]
    omitted: frozenset[str]
    imposed: frozenset[str]

    def among(self, keys: Collection[str]) -> "Disagreement":
        return replace(self, omitted=self.omitted & {*keys}, imposed=self.imposed & {*keys})

    @property
    def keys(self) -> frozenset[str]:
        return self.omitted | self.imposed

    @property
    def in_words(self) -> str:
        keys = sorted(self.omitted or self.imposed)
        given = [key for key in keys if key in self.made_with] or keys
        other = "" if self.omitted or given[0] not in self.made_with else "other settings: "
        return other + " and ".join(in_words(key, self.made_with) for key in given)


def is_other_source(release: Release, request: Request) -> bool:
    """A folder is the same source while two of these three stay: its path, its name and its weights."""
    manifest = release.manifest
    if manifest.source.commit or request.checkpoint.origin.commit:
        return manifest.source.id.lower() != request.checkpoint.origin.id.lower()
    same_path, same_name = (
        manifest.source.folder == request.checkpoint.origin.folder,
        manifest.name == request.name,
    )
    if same_path == same_name:
        return not same_path
    weights = {entry.inputs["weights"] for entry in manifest.files if "weights" in entry.inputs}
    if not weights or request.options.vocab_only:
        tokenizer = file_inputs(request, VOCABULARY)["tokenizer"]
        return all(entry.inputs.get("tokenizer") != tokenizer for entry in manifest.files)
    return request.checkpoint.weights_digest not in weights


def require_same_source(release: Release, request: Request, place: str, option: str) -> None:
    if is_other_source(release, request) and not request.options.replace_source:
        earlier, now = release.manifest.source.id, request.checkpoint.origin.id
        other = "from another folder, with other weights" if earlier == now else f"not of {now}"
        raise UsageError(
            f"{place} holds a release of {earlier}, {other}.",
            f"Choose another place with {option}, or pass --replace-source to replace that release.",
        )


def standing_artifacts(release: Release, request: Request, place: str) -> list[Artifact]:
    """What the place holds, as this command would make it. With `--prune`, only what the command asks for."""
    wanted = {artifact.label for artifact in wanted_artifacts(request)}
    labels = [label for label in release.manifest.quants if label in wanted or not request.options.prune]
    found = {label: find_artifact(request, label) for label in labels}
    undefined = [label for label, artifact in found.items() if not artifact]
    if undefined:
        raise UsageError(
            f"{place} holds {', '.join(undefined)}, which the recipe does not define.",
            "Put the mix back in the recipe, or pass --prune to remove it.",
        )
    return list(filter(None, found.values()))


def settle(
    release: Release,
    request: Request,
    artifacts: Sequence[Artifact],
    place: str,
    insisted: Collection[Artifact] = (),
) -> list[Artifact]:
    """The artifacts, each with the settings that it keeps here. Raises if the command would harm a file.

    Those that are `insisted` on are wanted exactly so, as are those that `--quant` names.
    """
    if request.options.remake:
        return list(artifacts)
    named = {artifact.label for artifact in wanted_artifacts(request)}
    to_publish = {artifact.label for artifact in insisted}
    explicit = set(to_publish)
    if request.options.quants or request.options.fit:
        explicit |= named
    settled = []
    for artifact in artifacts:
        label = artifact.label
        entries = release.manifest.of_quant(label)
        if entries:
            file = _StandingFile(
                entries[0], request, place, label in named, label in explicit, label in to_publish
            )
            artifact = file.with_its_split(file.with_its_matrix(artifact))
            file.require_same_header(artifact)
        settled.append(artifact)
    _require_one_matrix(request, settled, place)
    return settled


@dataclass(frozen=True)
class _StandingFile:
    """The recipe's list is enough to have it `named`. It is `explicit` if the command insists on it."""

    entry: FileEntry
    request: Request
    place: str
    named: bool
    explicit: bool
    is_to_publish: bool

    @property
    def disagreement(self) -> Disagreement:
        made = self.entry.settings or Settings()
        now = command_values(self.request)
        own = recipe_values(self.request)
        stated = stated_keys(self.request)
        differing = {
            key for key in {*made.values, *made.options, *now} if made.values.get(key) != now.get(key)
        }
        omitted = set()
        for key in differing - stated:
            was_option = key in made.options and made.options[key] == own.get(key)
            was_in_other_recipe = made.recipe != recipe_identity(self.request) and key not in now
            if was_option or was_in_other_recipe:
                omitted.add(key)
        return Disagreement(made.values, frozenset(omitted), frozenset(differing & stated))

    def with_its_matrix(self, artifact: Artifact) -> Artifact:
        entry, request = self.entry, self.request
        if not artifact.mix or matrix_inputs_of(entry) == matrix_inputs(request, artifact):
            return artifact
        if artifact.kept_matrix:
            raise self._unlike_the_published()
        if not request.recipe.rounding:
            as_made = self._with_standing_rounding(artifact)
            if as_made:
                return as_made
        differing = self.disagreement.among([*filter(shapes_matrix, self.disagreement.keys)])
        if not differing.omitted and (self.named or not differing.imposed):
            return artifact
        if self.explicit or (self.named and differing.imposed):
            raise self._refusal(differing, "and this command would make it otherwise")
        kept = replace(artifact, uses_imatrix=entry.uses_imatrix, rounding=entry.rounding, kept_matrix=entry)
        if entry.uses_imatrix and not has_same_matrix(entry, request, kept):
            raise self._refusal(differing, "and must be made again since its source has changed")
        events.note(f"{self.place}: {entry.quant} stays as it was made, with {differing.in_words}.")
        return kept

    def _with_standing_rounding(self, artifact: Artifact) -> Artifact | None:
        """ggml's rounding stays until another is named, or until the calibration changes anyway."""
        entry, request = self.entry, self.request
        follows_the_published = self.is_to_publish and artifact != find_artifact(request, artifact.label)
        if follows_the_published and entry.rounding != "ggml":
            raise self._unlike_the_published()
        plain = with_ggml_rounding(request, artifact)
        if matrix_inputs_of(entry) != matrix_inputs(request, plain):
            return None
        if self.is_to_publish:
            raise UsageError(
                f"{entry.quant} in {self.place} was made with --rounding ggml, and this command would make "
                "it otherwise.",
                "Pass --rounding ggml to publish it as it is, or --rounding compensated to make it again.",
            )
        events.note(
            f"{self.place}: {entry.quant} keeps ggml's rounding. --rounding compensated has less error."
        )
        return plain

    def with_its_split(self, artifact: Artifact) -> Artifact:
        """The tensors are the same in any split, so naming the quant is enough to ask for another."""
        differing = self.disagreement.among([SPLIT_SIZE])
        recorded = int(differing.made_with.get(SPLIT_SIZE, 0)) or None
        follows_recipe = not differing.keys and artifact.split_size == self.request.recipe.split_size
        is_for_publication = artifact.mix and self.explicit and not self.named
        if is_for_publication and recorded != artifact.split_size and not follows_recipe:
            raise self._unlike_the_published()
        is_asked = self.explicit or (self.named and differing.imposed)
        if not artifact.mix or not differing.keys or is_asked:
            return artifact
        return replace(artifact, split_size=recorded)

    def require_same_header(self, artifact: Artifact) -> None:
        old = self.entry.inputs
        new = file_inputs(self.request, artifact)
        if all(old.get(name) == new.get(name) for name in {*old, *new} - NOT_OF_THE_HEADER):
            return  # Then the settings differ in nothing that reaches the file.
        keys = [key for key in self.disagreement.keys if key != SPLIT_SIZE and not shapes_matrix(key)]
        differing = self.disagreement.among(keys)
        if differing.omitted:
            raise self._refusal(differing, "which this command lacks")
        if "name" in differing.imposed:
            raise UsageError(
                f"{self.place} holds {self.entry.name}, which the name {self.request.name} would replace.",
                f"Choose another place, or {REMAKE}.",
            )
        if differing.imposed and not self.named:
            raise UsageError(
                f"{self.entry.quant} in {self.place} was made with {differing.in_words}, and all files of a "
                "release must agree in that.",
                f"Name {self.entry.quant} too with --quant, or {REMAKE}.",
            )

    def _unlike_the_published(self) -> UsageError:
        return UsageError(
            f"{self.entry.quant} in {self.place} was made otherwise than the published one, which is stale.",
            "Give --out another folder.",
        )

    def _refusal(self, differing: Disagreement, consequence: str) -> UsageError:
        return UsageError(
            f"{self.entry.quant} in {self.place} was made with {differing.in_words}, {consequence}.",
            f"Give those settings again, as options or in the recipe, or {REMAKE}.",
        )


def _require_one_matrix(request: Request, artifacts: Sequence[Artifact], place: str) -> None:
    by_matrix: dict[str, list[Artifact]] = {}
    for artifact in artifacts:
        if artifact.uses_imatrix:
            key = digest_of(without_rounding(matrix_inputs(request, artifact)))
            by_matrix.setdefault(key, []).append(artifact)
    if len(by_matrix) > 1:
        kept = [artifact.label for artifact in artifacts if artifact.uses_imatrix and artifact.kept_matrix]
        raise UsageError(
            f"{', '.join(kept)} in {place} has another calibration than this command, and a release holds "
            "one importance matrix.",
            f"Give that calibration again, or {REMAKE}.",
        )
