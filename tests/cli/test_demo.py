from colour_model import colour_model, command, paint


def test_a_wrong_answer_has_the_true_digit_beside_it(tmp_path, capsys, monkeypatch):
    photos = [paint(tmp_path / digit / "a.png", "red") for digit in "01"]
    monkeypatch.setattr("regraft.api.demo.demo", lambda out: (colour_model("012"), photos))
    right, wrong = command(capsys, "demo").out.splitlines()
    assert right.endswith("  0  100.0%") and wrong.endswith("  0  100.0%  wrong: the digit is 1")
