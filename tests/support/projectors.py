"""Writing a source's projector, perhaps changed, and proving it."""

from ggufpress.convert.mapping.vision import map_projector, projector_header
from ggufpress.convert.quantize.write import write_files
from ggufpress.pipeline.request import resolve
from ggufpress.pipeline.stages.model import open_model
from ggufpress.pipeline.stages.prove import subject_of
from ggufpress.recipes.options import Options
from support.gate import checks_of
from support.parts import program
from support.proofs import in_this_process


def judged(folder, tmp_path, change=lambda model: model):
    program("llama-server")
    request = resolve(folder, Options(threads=1))
    with open_model(request, tmp_path) as opened, in_this_process():
        model = change(map_projector(request.checkpoint.files))
        write_files(model, {tmp_path / "mmproj.gguf": projector_header(model, "F16", {})}, threads=1)
        subject = subject_of(request, opened, tmp_path).with_built(projector=tmp_path / "mmproj.gguf")
        [check] = checks_of(subject, "vision").values()
        return check
