def test_the_scanned_port_is_paired_and_its_fault_is_placed(run_quick):
    results, _ = run_quick("scanned_gpt2")
    outcomes = [(result["verdict"], result["is_placed"]) for result in results.values()]
    assert outcomes == [("differ", True), ("agree", None)]
