//! `weftlink bench reshard` and `weftlink plan reshard`.

use serde_json::Value;

use crate::launcher::weftlink;
use crate::printed::succeeds;

fn json(arguments: &str) -> Value {
    serde_json::from_str(&succeeds(weftlink(arguments).arg("--json"))).unwrap()
}

#[test]
fn partial_to_broadcast_is_timed_beside_all_pairs() {
    let document = json("bench reshard -n 4 --shape 64x33 --from-ranks 0-1 --to-ranks 3,2");
    let rows = document["results"].as_array().unwrap().iter();
    let tensors = |row: &Value| row["bytes_sent"].as_u64().unwrap() / (64 * 33 * 4);
    let rows = rows.map(|row| (row["method"].as_str().unwrap(), tensors(row), row["wrong"] == 0));
    assert_eq!(Vec::from_iter(rows), [("weftlink", 3, true), ("all-pairs", 4, true)]);
}

#[test]
fn any_conversion_is_checked_on_any_number_of_ranks() {
    for arguments in [
        "-n 1 --shape 7",
        "-n 3 --shape 0x4 --from S0 --to S1",
        "-n 4 --shape 5x6x7 --from Pmax,P --from-mesh 2x2 --to S2,Pmin --to-mesh 2x2 --chunked",
    ] {
        let table = succeeds(&mut weftlink(&format!("bench reshard {arguments}")));
        let row = table.lines().find(|line| line.starts_with("  weftlink")).unwrap();
        assert!(row.ends_with(" 0"), "{table}");
    }
}

#[test]
fn a_plan_shows_the_load_and_a_time_that_grows_with_it() {
    let plan = |rows| {
        json(&format!("plan reshard -n 16 --from-ranks 0-7 --to-ranks 8-15 --shape {rows}x1024"))
    };
    let (small, large) = (plan(1024), plan(1 << 20));
    let load = |index: usize, name: &str| large["loads"][index][name].as_u64().unwrap();
    let eighths = |name| (load(0, name) + load(1, name)) >> 29;
    assert_eq!([eighths("bytes_sent"), eighths("bytes_received")], [15, 15]);
    assert!(load(0, "scratch_bytes").max(load(1, "scratch_bytes")) < 5 << 20);
    let time = |plan: &Value| plan["predicted_time_us"].as_f64().unwrap();
    assert!((500.0..1100.0).contains(&(time(&large) / time(&small))), "{small} {large}");
}

#[test]
fn layouts_are_read_as_people_write_them() {
    let plan = |from: &str, shape: &str| {
        let mut command = weftlink("plan reshard -n 8 --from-mesh 2X4 --type BF16");
        succeeds(command.args(["--from", from, "--shape", shape]))
    };
    let clean = plan("S1,P", "8x9");
    assert!(
        clean.contains("[8, 9] bf16 from S1,P(sum) on a 2x4 mesh of ranks 0-7 to B"),
        "{clean}"
    );
    assert_eq!(plan("[Shard(1), Partial(sum)]", "(8, 9)"), clean);
    assert_eq!(plan(" s1 , partial_sum\r", "8 X 9"), clean);
}

#[test]
fn bad_arguments_are_named() {
    for (arguments, words) in [
        ("plan reshard -n 4 --from-ranks 0,1,1", "rank 1 is listed twice in the source mesh"),
        ("plan reshard -n 4 --to-ranks 2-4", "rank 4 is out of range"),
        ("plan reshard -n 4 --to-ranks 0-99999999999", "give up to"),
        ("plan reshard -n 4 --to-mesh 2x3 --to B,B", "needs 6 ranks, but lists 4"),
        ("plan reshard -n 4 --from S-1", "is none of S0"),
        ("plan reshard -n 4 --shape 9999999999x9999999999", "larger than any memory"),
        ("bench reshard -n 2 --to S2", "splits dimension 2"),
        ("bench reshard -n 2 --shape 99999999x99999999", "give a smaller --shape"),
    ] {
        let output = weftlink(arguments).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && stderr.contains(words), "{arguments}: {stderr}");
    }
}
