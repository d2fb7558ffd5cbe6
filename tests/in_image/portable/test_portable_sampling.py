import portable_harness  # noqa: F401
import torch


def test_greedy_takes_the_first_best_token():
    logits = torch.tensor([[0.0, 3.0, 3.0], [-torch.inf, -torch.inf, -9.0], [1.0, 0.0, -1.0]])
    assert torch.ops._C.greedy_argmax(logits).tolist() == [1, 2, 0]


def test_draws_follow_the_softmax_and_never_take_a_masked_token():
    chances, draws = torch.tensor([0.0, 0.5, 0.3, 0.0, 0.15, 0.05]), 10_000
    tokens = torch.ops._C.fused_gumbel_argmax((chances.log() + 7).expand(draws, -1), torch.arange(draws))
    error = (torch.bincount(tokens, minlength=6) / draws - chances).abs()
    assert (error <= 4 * (chances * (1 - chances) / draws).sqrt()).all()


def test_a_seeded_draw_does_not_depend_on_the_rest_of_the_batch():
    torch.manual_seed(0)
    logits, seeds = torch.randn(8, 1000), torch.randint(2**31, (8,))
    together = torch.ops._C.fused_gumbel_argmax(logits, seeds)
    alone = [torch.ops._C.fused_gumbel_argmax(logits[[row]], seeds[[row]]).item() for row in range(8)]
    assert together.tolist() == alone


def test_drawing_changes_neither_the_logits_nor_the_global_generator():
    logits, state = torch.zeros(2, 50), torch.get_rng_state()
    torch.ops._C.fused_gumbel_argmax(logits, torch.tensor([1, 2]))
    assert not logits.any()
    assert torch.equal(torch.get_rng_state(), state)
