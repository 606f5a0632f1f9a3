//! `weftlink bench kv`, and the example of a KV-cache transfer.

#[path = "../../../examples/kv_cache.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod example;

use std::process::Command;

use serde_json::json;

use crate::bench::document;
use crate::launcher::{run, shell, weftlink};
use crate::printed::{fails, succeeds};

const SMALL: &str = "bench kv --layers 2 --pages 3";

#[test]
fn the_benchmark_checks_every_case_on_any_number_of_ranks() {
    for (ranks, backend, more, cases) in
        [(1, "tcp", "", 2), (2, "shm", "--pull", 4), (5, "tcp", "--page-bytes 1001", 4)]
    {
        let arguments = format!("{SMALL} -n {ranks} --backend {backend} {more} --json");
        let report = document(&mut weftlink(&arguments));
        assert_eq!((&report["ranks"], &report["backends"]), (&json!(ranks), &json!([backend])));
        let rows = report["results"].as_array().unwrap();
        let bytes = 6 * report["page_bytes"].as_u64().unwrap();
        assert!(
            rows.len() == cases && rows.iter().all(|it| it["wrong"] == 0 && it["bytes"] == bytes)
        );
        let times = Vec::from_iter(rows.iter().map(|row| row["time_us"].as_f64().unwrap()));
        let share = times[1..].iter().copied().fold(f64::MAX, f64::min) / times[0];
        assert!((report["share_of_contiguous"].as_f64().unwrap() - share).abs() < 1e-6, "{report}");
    }
    let table = succeeds(&mut weftlink(SMALL));
    assert!(table.contains("push 2 layers of 3 pages of 32768 bytes"), "{table}");
    assert!(table.contains("of the fastest contiguous transfer's speed"), "{table}");
}

#[test]
fn the_benchmark_refuses_a_shape_that_is_empty_too_large_or_disputed() {
    fails(&mut weftlink("bench kv --pages 0"), 2, "--pages");
    fails(&mut weftlink("bench kv --page-bytes lots"), 2, "from 1 byte to 1G");
    fails(&mut weftlink("bench kv -n 1 --page-bytes 1G --layers 60000"), 1, "more memory than");
    fails(
        &mut shell(2, "$W bench kv --pages $((R + 1))"),
        1,
        "rank 1 was asked to do something else",
    );
}

/// Starts copies of itself as the workers.
#[test]
fn the_example_joins_the_heads_of_two_workers() {
    let program = std::env::current_exe().unwrap();
    let name = std::thread::current().name().unwrap().to_owned();
    let arguments = ["--nocapture", "--exact", &name];
    if std::env::var_os("TEST_IS_WORKER").is_some() {
        let worker = || {
            let mut command = Command::new(&program);
            command.args(arguments);
            command
        };
        return example::run(worker).unwrap();
    }
    // The launcher gives them a secret.
    let mut command = run(&["-n", "1", "--"]);
    let printed = succeeds(command.arg(&program).args(arguments).env("TEST_IS_WORKER", "1"));
    assert!(printed.contains("request 17 has all 8 heads of 8 layers"), "{printed}");
}
