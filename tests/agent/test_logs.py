from harness.runfolder import writer


def test_a_full_log_keeps_its_start_and_its_end_within_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 200)
    for line in range(1000):
        writer.append_to_log(tmp_path / "worker-0.log", f"line {line}\n")
    first, previous, newest = ((tmp_path / f"worker-0.log{end}").read_text() for end in (".first", ".previous", ""))
    assert first.startswith("line 0\nline 1\n")
    end = [int(line.split()[1]) for line in (previous + newest).splitlines() if line.startswith("line")]
    assert end == list(range(end[0], 1000))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 3 * 210
