"""Files from llama.cpp's own quantizer pass the checks of weights, at every type."""

from collections import Counter

from ggufpress.core.source import FolderFiles
from ggufpress.formats.output import Output
from ggufpress.formats.quants import FILE_TYPES
from ggufpress.validate.gate import run_checks
from support.gate import subject_of, tokenizer_of
from support.synthetic import VOCAB, encode, llama_quantize, own_imatrix, random_llama, write_quants

MODEL = random_llama(layers=1)


def test_every_type_passes(tmp_path):
    imatrix = own_imatrix(MODEL, tmp_path)
    [source] = write_quants(MODEL, tmp_path, ["BF16"], imatrix=imatrix)["BF16"].paths
    outputs = [
        Output(quant, (llama_quantize(source, tmp_path / f"theirs-{quant}.gguf", quant, imatrix),))
        for quant in FILE_TYPES
    ]
    subject = subject_of(
        tokenizer_of(encode), tmp_path, model=MODEL, metadata=VOCAB, files=FolderFiles(tmp_path)
    )
    checks = run_checks(subject.with_outputs(outputs), ["header", "weights"])
    assert [check.summary for check in checks if check.status == "failed"] == []
    passed = Counter(check.name for check in checks if check.status == "passed")
    names = ("hyperparameters", "file_type", "source_settings", "loads", "read_back")
    assert passed == dict.fromkeys(names, len(FILE_TYPES))
