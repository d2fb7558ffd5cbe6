from support.records import record
from vllm_kiln.ci.job_summary import evidence_table
from vllm_kiln.evidence.records import Answer


def test_an_answer_stays_text_in_the_job_summary():
    answer = Answer(prompt="", text="a | b\n# c <img src=x> [d](e) `f`")
    row = evidence_table([record("cpu", answer=answer)]).strip().splitlines()[2:]
    assert len(row) == 1
    assert r"| a \| b \# c \<img src=x\> \[d\](e) \`f\` |" in row[0]
