"""Checkpoints that have a vocab.txt in place of tokenizer.json."""

from phalanx_launcher.artifacts import s3, staging


def test_one_is_staged(tmp_path, monkeypatch):
    files = {"config.json": '{"model_type": "bert"}', "vocab.txt": "[UNK]\n[CLS]\n[SEP]\n", "model.safetensors": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    uploaded = {}
    monkeypatch.setattr(s3.Prefix, "objects", lambda self: {})
    monkeypatch.setattr(s3.Prefix, "upload", lambda self, some: uploaded.update(some))
    staging.stage(str(tmp_path), "s3://bucket/model/", None, [])
    assert files.keys() <= uploaded.keys()
