import io
import zipfile

import torch
from torch import nn


def test_a_broken_pt2_is_bad_input(cli, tmp_path):
    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(nn.Linear(64, 64).eval(), (torch.ones(64),)), path)
    whole, archive = path.read_bytes(), zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    weights = max(archive.infolist(), key=lambda each: each.file_size).filename

    def rewritten(name, content):
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as copy:
            for each in archive.namelist():
                if content is not None or not each.endswith(name):
                    copy.writestr(each, content if each.endswith(name) else archive.read(each))
        return data.getvalue()

    torch.save({"weight": torch.ones(2)}, path)
    at = whole.index(archive.read(weights)) + 100
    broken = [b"", b"text", whole[: len(whole) // 2], whole[:-10], path.read_bytes()]
    broken += [rewritten("models/model.json", b"{}"), rewritten(weights, None), rewritten(weights, b"1234")]
    broken += [whole[:at] + bytes(8) + whole[at + 8 :]]
    for index, content in enumerate(broken):
        path.write_bytes(content)
        run = cli("compare", path, "-b", "cpu")
        assert (index, run.status, "not a whole exported program" in run.err) == (index, 2, True), run.err
