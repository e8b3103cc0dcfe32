def test_the_quick_bugs_are_found_and_their_fixes_pass(run_quick):
    results, metrics = run_quick("known_bugs")
    assert [row["kind"] for row in metrics] == ["lengths", "padding", "caches"]
    assert all((row["faulty"], row["fixed"]) == ("differ", "agree") for row in metrics)
    assert results["harness"] == {"found": 3, "share_found": 1, "false_alarms": 0}
    # The example is too short for the window and has no padding, but it does use the cache.
    assert [row["allclose"]["found"] for row in metrics] == [False, False, True]
    assert results["allclose"]["false_alarms"] == 0
