//! `weftlink bench`.

use std::io::Read;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use crate::launcher::{Launcher, open_terminal, shell, weftlink};
use crate::printed::{fails, succeeds};

const NAMES: [&str; 15] = [
    "latency",
    "stream",
    "put",
    "get",
    "atomic",
    "barrier",
    "broadcast",
    "allreduce",
    "reduce-scatter",
    "allgather",
    "alltoall",
    "reduce",
    "gather",
    "scatter",
    "scan",
];

/// Fails unless stdout is one document and no more.
#[track_caller]
pub(crate) fn document(command: &mut Command) -> Value {
    serde_json::from_str(&succeeds(command)).unwrap()
}

fn sizes(document: &Value) -> Vec<u64> {
    document["results"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["bytes"].as_u64().unwrap())
        .collect()
}

fn run_every_benchmark(ranks: u32, backend: &str) {
    let n = f64::from(ranks);
    // 1,200 bytes divide among each job's ranks. The larger size is beyond any eager limit.
    for (name, asked) in NAMES.into_iter().flat_map(|name| [(name, 1200), (name, 600_000)]) {
        let (bytes, bus_factor) = match name {
            "atomic" => (8, 1.0),
            "barrier" => (0, 1.0),
            "allreduce" => (asked, 2.0 * (n - 1.0) / n),
            "reduce-scatter" | "allgather" | "alltoall" | "gather" | "scatter" => {
                (asked, (n - 1.0) / n)
            }
            _ => (asked, 1.0),
        };
        let report = document(&mut weftlink(&format!(
            "bench {name} -n {ranks} --backend {backend} --json \
             --min-bytes {asked} --max-bytes {asked}"
        )));
        assert_eq!(report["format_version"], 1);
        assert_eq!((&report["benchmark"], &report["ranks"]), (&json!(name), &json!(ranks)));
        assert_eq!(report["backends"], json!([if ranks == 1 { "self" } else { backend }]));
        assert_eq!(sizes(&report), [bytes], "{report}");

        let number = |field: &str| report["results"][0][field].as_f64().unwrap();
        let is_near = |a: f64, b: f64| (a - b).abs() <= 1e-9 * b;
        let bandwidth = bytes as f64 / number("time_us") / 1e3;
        assert!(number("time_us") > 0.0 && number("iterations") >= 1.0, "{report}");
        assert!(is_near(number("algbw_gb_per_s"), bandwidth), "{report}");
        assert!(is_near(number("busbw_gb_per_s"), bandwidth * bus_factor), "{report}");
        assert_eq!(number("wrong"), 0.0);
    }
}

#[test]
fn every_benchmark_runs_alone() {
    run_every_benchmark(1, "shm");
}

#[test]
fn every_benchmark_runs_on_shm() {
    run_every_benchmark(2, "shm");
    run_every_benchmark(5, "shm");
}

#[test]
fn every_benchmark_runs_on_tcp() {
    run_every_benchmark(3, "tcp");
}

#[test]
fn every_benchmark_runs_on_no_bytes() {
    for name in NAMES {
        let report = document(&mut weftlink(&format!("bench {name} --json --max-bytes 0")));
        assert_eq!(sizes(&report), [if name == "atomic" { 8 } else { 0 }]);
    }
}

#[test]
fn the_default_is_one_table_from_two_ranks() {
    let table = succeeds(&mut weftlink("bench allreduce"));
    let (header, rows): (Vec<_>, Vec<_>) = table.lines().partition(|line| line.starts_with('#'));
    assert!(header[0].ends_with("allreduce on 2 ranks, over shm"), "{table}");
    let columns: Vec<_> = header[3].split_whitespace().collect();
    assert_eq!(columns, ["#", "size", "iterations", "time", "algbw", "busbw", "#wrong"]);
    assert_eq!(rows.len(), 20, "{table}");
    for (row, power) in rows.into_iter().zip(3..) {
        let numbers: Vec<f64> = row.split_whitespace().map(|cell| cell.parse().unwrap()).collect();
        assert_eq!((numbers.len(), numbers[0], numbers[5]), (6, f64::from(1 << power), 0.0));
    }
}

#[test]
fn sizes_double_and_are_rounded_to_fit() {
    for (arguments, expected) in [
        ("latency --min-bytes 0 --max-bytes 5", &[0, 1, 2, 4][..]),
        ("put --min-bytes 1.5KiB --max-bytes 3k", &[1536, 3072]),
        ("get --min-bytes 8M", &[8 << 20]),
        ("allreduce --min-bytes 1 --max-bytes 8", &[4, 8]),
        ("allgather -n 3 --max-bytes 64", &[12, 24, 60]),
    ] {
        let report = document(&mut weftlink(&format!("bench {arguments} --json")));
        assert_eq!(sizes(&report), expected, "{arguments}");
    }
}

#[test]
fn names_are_read_as_people_type_them() {
    for (typed, name) in [
        ("AllReduce", "allreduce"),
        ("reduce_scatter", "reduce-scatter"),
        ("ALL-TO-ALL", "alltoall"),
    ] {
        let report = document(&mut weftlink(&format!("bench {typed} --json --max-bytes 8")));
        assert_eq!(report["benchmark"], name);
    }
}

#[test]
fn the_header_names_the_backends_that_carry_the_benchmark() {
    for (name, backends) in [("barrier", json!(["shm", "tcp"])), ("atomic", json!(["shm"]))] {
        let script = format!("WEFTLINK_HOST_ID=host$((R / 2)) $W bench {name} --json");
        assert_eq!(document(&mut shell(3, &script))["backends"], backends);
    }
}

#[test]
fn bad_names_and_sizes_are_explained() {
    for (arguments, code, words) in [
        ("", 2, "required"),
        ("gossip", 2, NAMES.join(", ").as_str()),
        ("put --min-bytes lots", 2, "'lots'"),
        ("put --max-bytes -1", 2, "such as 4096"),
        ("put --min-bytes 2k --max-bytes 1k", 1, "is 2048, which is above --max-bytes, 1024"),
        ("allreduce -n 1 --max-bytes 4EiB", 1, "rank 0: cannot allocate 4611686018427387904"),
    ] {
        assert_eq!(fails(&mut weftlink(&format!("bench {arguments}")), code, words).stdout, "");
    }
}

#[test]
fn ranks_with_other_arguments_are_refused() {
    for arguments in ["$([ $R = 2 ] && echo get || echo put)", "put --max-bytes $((8 + R / 2))"] {
        fails(&mut shell(3, &format!("$W bench {arguments}")), 1, "rank 2 was asked");
    }
}

#[test]
fn a_rank_that_dies_is_named_by_the_others() {
    let job = Launcher::start(&mut shell(2, "echo $R $$; exec $W bench allreduce"));
    // Both ranks print before they meet, and the header comes after.
    let ranks = job.ids(2);
    job.lines(1);
    kill(ranks[1], Signal::SIGKILL).unwrap();
    let outcome = job.finish();
    assert_eq!(
        outcome.stderr.matches("weftlink: rank 0: rank 1 is gone").count(),
        1,
        "{outcome:?}"
    );
    assert_eq!(outcome.code, Some(137));
}

#[test]
fn a_terminal_gets_one_progress_bar_and_a_pipe_none() {
    let command = || {
        let mut command = weftlink("bench latency -n 3 --json --max-bytes 32");
        command.env("TERM", "xterm");
        command
    };
    let (mut screen, terminal) = open_terminal();
    assert_eq!(sizes(&document(command().stderr(terminal))), [8, 16, 32]);
    let mut shown = Vec::new();
    // A terminal ends with an error.
    screen.read_to_end(&mut shown).unwrap_err();
    let shown = String::from_utf8(shown).unwrap();
    assert!(shown.contains("latency [") && shown.contains("] 1/3 sizes"), "{shown:?}");
    assert_eq!(shown.matches("] 2/3 sizes").count(), 1, "{shown:?}");

    succeeds(&mut command());
}
