import re
import textwrap


def test_demo_trains_every_method_and_prints_runnable_code(dgdeploy, capsys):
    code, out, _ = dgdeploy("demo")
    assert code == 0
    rows = [line.split() for line in out.splitlines() if "%" in line and "adapt" not in line]
    assert [row[0] for row in rows] == ["erm", "decaug", "stylize"]
    assert all(float(row[1][:-1]) > 90 and row[5] == "pass" for row in rows)
    assert len({row[4] for row in rows}) == 1  # each ships as many weights as ERM
    before, after = map(float, re.search(r"from (.*)% to (.*)% there", out).groups())
    assert after > max(before, 85)

    exec(textwrap.dedent(out.partition("Embed the model:")[2]))
    assert capsys.readouterr().out.strip() in ("circle", "square", "star", "triangle")
    assert dgdeploy("verify").code == 0
