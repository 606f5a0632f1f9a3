//! `weftlink bench moe`.

use serde_json::json;

use crate::bench::document;
use crate::launcher::weftlink;
use crate::printed::{fails, succeeds};

#[test]
fn both_modes_give_right_results_on_any_job() {
    for (ranks, backend, tokens, options) in [
        (1, "shm", 0, "--type f16"),
        (2, "shm", 9, "--type f32 --quantisation int8"),
        (3, "tcp", 9, "--quantisation fp8"),
    ] {
        let report = document(&mut weftlink(&format!(
            "bench moe -n {ranks} --backend {backend} --json --tokens {tokens} --hidden 130 \
             --experts 7 --top-k 3 {options}"
        )));
        assert_eq!(report["benchmark"], "moe");
        assert_eq!(json!([report["ranks"], report["tokens"]]), json!([ranks, tokens]));
        let rows = report["results"].as_array().unwrap();
        assert_eq!(
            Vec::from_iter(rows.iter().map(|row| &row["mode"])),
            ["throughput", "low-latency"]
        );
        assert!(rows.iter().all(|row| row["wrong"] == 0), "{report}");
    }
}

#[test]
fn the_table_has_a_line_for_the_mode_that_is_asked_for() {
    let table = succeeds(&mut weftlink("bench moe --mode low-latency --tokens 4 --hidden 64"));
    assert!(table.contains("4 tokens of 64 bf16 from each rank, to 8 of 256 experts"), "{table}");
    let lines = Vec::from_iter(table.lines().filter(|line| !line.starts_with('#')));
    let words = Vec::from_iter(lines[0].split_whitespace());
    assert!(lines.len() == 1 && matches!(words[..], ["low-latency", _, _, _, "0"]), "{table}");
}

#[test]
fn a_shape_that_makes_no_sense_is_refused_once() {
    fails(&mut weftlink("bench moe --experts 4"), 1, "--top-k is 8, but there are 4 experts");
    fails(&mut weftlink("bench moe --hidden 0"), 1, "the hidden size is 0");
    fails(&mut weftlink("bench moe --type f64"), 2, "f32, bf16, f16");
    let huge = "bench moe -n 1 --tokens 100000000 --hidden 10000000";
    fails(&mut weftlink(huge), 1, "lower --tokens");
}
