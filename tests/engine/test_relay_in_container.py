from support.relay_check import check_relay


def test_large_requests_at_once_reach_a_server_that_has_no_network(first_build):
    check_relay(first_build[1]["id"])
