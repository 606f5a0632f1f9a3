//! `weftlink plan`.

use std::io::Write;
use std::process::Command;

use serde_json::Value;

use crate::launcher::weftlink;
use crate::printed::succeeds;

fn plan(command: &mut Command) -> Value {
    serde_json::from_str(&succeeds(command.arg("--json"))).unwrap()
}

/// The candidates that may be chosen, fastest first.
fn eligible(plan: &Value) -> Vec<(&str, f64)> {
    let rows =
        plan["candidates"].as_array().unwrap().iter().filter(|row| row["left_out"].is_null());
    rows.map(|row| (row["algorithm"].as_str().unwrap(), row["predicted_time_us"].as_f64().unwrap()))
        .collect()
}

fn described(text: &str) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

#[track_caller]
fn assert_refused(command: &mut Command, status: i32, words: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && stderr.contains(words), "{stderr}");
    assert!(output.stdout.is_empty());
}

#[test]
fn the_fastest_candidate_is_chosen_at_any_scale() {
    for arguments in [
        "allreduce --ranks 65536 --bytes 1MiB",
        "AllToAll -n 4096 --bytes 32k",
        "gatherv -n 3 --bytes 12",
        "reduce_scatter -n 1 --bytes 0",
        "broadcast -n 1000 --bytes 1PiB",
        "barrier --ranks 100",
    ] {
        let plan = plan(&mut weftlink(&format!("plan {arguments}")));
        let candidates = eligible(&plan);
        let chosen = candidates.iter().find(|(name, _)| plan["choice"] == *name).unwrap();
        assert!(chosen.1 <= candidates[0].1 * 1.0001, "{plan:#}");
        assert!(candidates.is_sorted_by(|a, b| a.1 <= b.1), "{plan:#}");
    }
}

#[test]
fn the_table_marks_the_choice_and_what_is_left_out() {
    let table = succeeds(&mut weftlink("plan allreduce --ranks 24 --bytes 64MiB --reproducible"));
    assert!(
        table.starts_with("# allreduce of 67108864 bytes on 24 ranks, on 3 hosts\n"),
        "{table}"
    );
    let row = |name| table.lines().find(|line| line.trim_start().starts_with(name)).unwrap();
    assert!(row("ring ").ends_with("left out: its order is not the reproducible one"), "{table}");
    assert_eq!(table.matches("chosen by the cost model").count(), 1, "{table}");
}

#[test]
fn the_setting_overrides_the_choice_within_its_sizes() {
    let at = |bytes| {
        let mut command = weftlink(&format!("plan allreduce --ranks 16 --bytes {bytes}"));
        plan(command.env("WEFTLINK_ALGORITHMS", "allreduce:ring:-1k"))
    };
    assert_eq!(
        (&at(8)["choice"], &at(8)["chosen_by"]),
        (&"ring".into(), &"WEFTLINK_ALGORITHMS".into())
    );
    assert_eq!(at(2048)["chosen_by"], "the cost model");
}

#[test]
fn a_described_cluster_is_priced() {
    let file = described("ranks_per_host = 1\r\nlatency = 10us\r\nbandwidth = 8 Gbit/s\r\n");
    let plan = plan(weftlink("plan broadcast --ranks 2 --bytes 5000 --cluster").arg(file.path()));
    assert_eq!(eligible(&plan)[0], ("binomial", 15.0));
}

#[test]
fn mistakes_are_named() {
    for (arguments, status, words) in [
        ("allreduse --ranks 2 --bytes 8", 2, "the collectives are barrier, broadcast"),
        ("allreduce --ranks 0 --bytes 8", 2, "from 1 to 1048576"),
        ("allreduce --ranks 2 --bytes -1", 2, "such as 4096"),
        ("allreduce --ranks 2", 1, "give --bytes"),
        ("barrier --ranks 2 --cluster /nonexistent", 1, "/nonexistent: cannot read"),
        ("barrier --ranks 2 --cluster /dev/zero", 1, "over 1 MiB"),
    ] {
        assert_refused(&mut weftlink(&format!("plan {arguments}")), status, words);
    }
    let barrier = || weftlink("plan barrier --ranks 2");
    assert_refused(barrier().env("WEFTLINK_ALGORITHMS", "scan:ring"), 1, "tree, doubling, chain");
    let file = described("# ours\nrails = 2\nlatency = soon\n");
    assert_refused(barrier().arg("--cluster").arg(file.path()), 1, "line 3: latency is \"soon\"");
}
