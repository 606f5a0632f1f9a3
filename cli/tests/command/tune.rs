//! `weftlink tune`, and the jobs that are given its file.

use serde_json::{Value, json};

use crate::bench::document;
use crate::launcher::{shell, weftlink};
use crate::printed::{fails, succeeds};

const TUNING: &str = "WEFTLINK_TUNING_FILE";

fn with_rule(rule: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = json!({ "format_version": 1, "ranks": 4, "algorithms": [rule] });
    std::fs::write(&file, text.to_string()).unwrap();
    file
}

#[test]
fn a_job_takes_the_file_that_it_writes() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weftlink-tuning.json");
    std::fs::write(&path, "an old file is no obstacle").unwrap();
    let printed =
        succeeds(weftlink("tune --max-bytes 200").current_dir(&folder).env(TUNING, &path));
    assert!(printed.contains("Wrote weftlink-tuning.json"), "{printed}");
    let file: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    assert_eq!((&file["format_version"], &file["ranks"]), (&json!(1), &json!(2)));
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
    assert_eq!(document(weftlink("bench barrier --json").env(TUNING, &path))["ranks"], 2);
}

#[test]
fn a_measured_rule_holds_for_its_ranks_and_gives_way_to_the_users() {
    let file = with_rule("allreduce:double-tree:0-4095");
    let choose = |arguments: &str, rules: &str| {
        let mut command = weftlink(&format!("plan allreduce --json {arguments}"));
        let plan = document(command.env(TUNING, file.path()).env("WEFTLINK_ALGORITHMS", rules));
        format!("{} by {}", plan["choice"], plan["chosen_by"]).replace('"', "")
    };
    assert_eq!(choose("-n 4 --bytes 8", ""), "double-tree by WEFTLINK_TUNING_FILE");
    assert_eq!(choose("-n 4 --bytes 8", "allreduce:ring"), "ring by WEFTLINK_ALGORITHMS");
    for arguments in ["-n 8 --bytes 8", "-n 4 --bytes 4k", "-n 4 --bytes 8 --mapped"] {
        assert!(choose(arguments, "").ends_with("by the cost model"), "{arguments}");
    }
}

#[test]
fn bad_input_is_named() {
    fails(&mut weftlink("tune -o /no/such/folder/file"), 1, "cannot write /no/such/folder/file");
    fails(&mut shell(2, "$W tune --max-bytes 6$WEFTLINK_RANK"), 1, "differ in --max-bytes");
    fails(weftlink("bench barrier -n 1").env(TUNING, "/no/such/file"), 1, "No such file");
    let (wrong, right) = (with_rule("allreduce:rign"), with_rule("allreduce:ring"));
    fails(
        weftlink("bench barrier -n 1").env(TUNING, wrong.path()),
        1,
        "\"allreduce:rign\" must be",
    );
    let second =
        "[ $WEFTLINK_RANK = 0 ] || { WEFTLINK_TUNING_FILE= $W bench barrier 2>/dev/null; exit 0; }";
    let mut uneven = shell(2, &format!("{second}; $W bench barrier"));
    fails(uneven.env(TUNING, right.path()), 1, "WEFTLINK_TUNING_FILE; give every rank the same");
}
