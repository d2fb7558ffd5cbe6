import random

import pytest
from vllm.v1.request import RequestStatus


def late_receive(engine):
    engine.start("plain")
    engine.abort("plain")
    engine.step(received=["plain"])
    engine.assert_freed_once("plain")


def late_send(engine):
    engine.start("plain")
    engine.abort("plain")
    engine.step(sent=["plain"])
    engine.assert_freed_once("plain")


def duplicate_receive(engine):
    receive_after_abort(engine)
    engine.step(received=["receiver"])
    engine.assert_freed_once("receiver")


def duplicate_send(engine):
    send_after_finish(engine)
    engine.step(sent=["sender"])
    engine.assert_freed_once("sender")


def received_and_sent_in_one_step(engine):
    engine.start("receiver-sender")
    engine.abort("receiver-sender")
    assert not engine.freed
    engine.step(received=["receiver-sender"], sent=["receiver-sender"])
    engine.assert_freed_once("receiver-sender")


def receive_for_a_running_request(engine):
    request = engine.start("plain")
    engine.step(received=["plain"])
    assert not engine.freed
    engine.run_to_end(request)
    engine.assert_freed_once("plain")


def send_for_a_running_request(engine):
    request = engine.start("plain")
    engine.step(sent=["plain"])
    assert not engine.freed
    engine.run_to_end(request)
    engine.assert_freed_once("plain")


def live_request_received_and_sent_in_one_step(engine):
    request = engine.start("receiver")
    engine.step(received=["receiver"], sent=["receiver"])
    assert not engine.freed
    engine.run_to_end(request)
    engine.assert_freed_once("receiver")


def receive_then_run(engine):
    request = engine.start("receiver")
    engine.step()
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    engine.step(received=["receiver"])
    engine.run_to_end(request)
    engine.assert_freed_once("receiver")


def receive_after_abort(engine):
    engine.start("receiver")
    engine.abort("receiver")
    assert not engine.freed
    engine.step(received=["receiver"])
    engine.assert_freed_once("receiver")


def send_after_finish(engine):
    engine.run_to_end(engine.start("sender"))
    assert not engine.freed
    engine.step(sent=["sender"])
    engine.assert_freed_once("sender")


STALE = {
    late_receive: "receive for request plain, which is already freed",
    late_send: "send for request plain, which is already freed",
    duplicate_receive: "receive for request receiver, which is already freed",
    duplicate_send: "send for request sender, which is already freed",
    received_and_sent_in_one_step: "send for request receiver-sender, which is already freed",
    receive_for_a_running_request: "receive for request plain, which is not waiting for one",
    send_for_a_running_request: "send for request plain, which is still live",
    live_request_received_and_sent_in_one_step: "send for request receiver, which is still live",
}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "patched_scheduler"]


@pytest.mark.parametrize("scenario", STALE)
def test_a_stale_completion_kills_the_stock_scheduler(stock, scenario):
    with pytest.raises(AssertionError) as failure:
        scenario(stock)
    assert "_update_from_kv_xfer_finished" in [frame.name for frame in failure.traceback]


@pytest.mark.parametrize("scenario", STALE)
def test_a_stale_completion_is_skipped_and_logged(patched, scenario, caplog):
    scenario(patched)
    assert warnings(caplog) == [f"Skipping a finished KV {STALE[scenario]}."]


@pytest.mark.parametrize("scenario", [receive_then_run, receive_after_abort, send_after_finish])
def test_a_timely_completion_works_as_before(stock, patched, scenario, caplog):
    scenario(stock)
    scenario(patched)
    assert not warnings(caplog)


def test_the_connector_still_hears_of_a_skipped_completion(patched):
    patched.step(received=["gone"], sent=["lost"])
    heard = patched.scheduler.connector.outputs[-1]
    assert (heard.finished_recving, heard.finished_sending) == ({"gone"}, {"lost"})


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_aborts_and_completions_frees_each_request_once(patched, seed):
    choose = random.Random(seed)
    names = [f"{kind}{n}" for kind in ("plain", "receiver", "sender", "receiver-sender") for n in (1, 2)]
    requests = {name: patched.start(name) for name in names}
    for _ in range(12):
        patched.abort(choose.choice(names))
        patched.step(received=choose.sample(names, 2), sent=choose.sample(names, 2))
        assert all(requests[name].is_finished() for name in patched.freed)
    patched.abort(names)
    patched.step(received=names, sent=names)
    patched.assert_freed_once(*names)
