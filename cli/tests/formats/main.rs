//! Files and documents as each version of their format was written. None of them is ever edited.

#[expect(dead_code)]
#[path = "../command/launcher.rs"]
mod launcher;
#[expect(dead_code)]
#[path = "../command/printed.rs"]
mod printed;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use weftlink_engine::TuningFile;
use weftlink_engine::flight::Record;

use crate::launcher::weftlink;
use crate::printed::succeeds;

fn kept(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/version-1").join(name)
}

fn read(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(kept(name)).unwrap()).unwrap()
}

fn document(command: &mut Command) -> Value {
    serde_json::from_str(&succeeds(command.arg("--json"))).unwrap()
}

fn assert_is_written_as_read<T: DeserializeOwned + Serialize>(name: &str) {
    let parsed: T = serde_json::from_value(read(name)).unwrap();
    assert_eq!(serde_json::to_value(parsed).unwrap(), read(name));
}

/// Values differ from run to run, and fields may be added.
fn assert_has_the_fields(kept: &Value, today: &Value, path: &str) {
    match (kept, today) {
        (Value::Object(kept), Value::Object(today)) => {
            for (name, value) in kept {
                let path = format!("{path}.{name}");
                let field = today.get(name).unwrap_or_else(|| panic!("{path} is gone"));
                assert_has_the_fields(value, field, &path);
            }
        }
        (Value::Array(kept), Value::Array(today)) => {
            if let Some(first) = kept.first() {
                assert_has_the_fields(first, today.first().expect(path), path);
            }
        }
        (Value::Null, _) | (_, Value::Null) => {}
        _ => assert_eq!(std::mem::discriminant(kept), std::mem::discriminant(today), "{path}"),
    }
}

#[test]
fn flight_records_still_name_the_culprit() {
    let report = succeeds(weftlink("flight").arg(kept("flight")));
    assert!(report.contains("2 of 3 ranks wrote a record"), "{report}");
    assert!(report.lines().last().unwrap().contains("rank 2"), "{report}");
    assert_is_written_as_read::<Record>("flight/rank-0.json");
}

#[test]
fn a_tuning_file_still_chooses() {
    let plan = || weftlink("plan allreduce --ranks 4 --bytes 8");
    assert_ne!(document(&mut plan())["choice"], "ring");
    assert_eq!(document(plan().env("WEFTLINK_TUNING_FILE", kept("tuning.json")))["choice"], "ring");
    assert_is_written_as_read::<TuningFile>("tuning.json");
}

#[test]
fn a_described_cluster_is_still_read() {
    let table = succeeds(weftlink("plan barrier --ranks 12 --cluster").arg(kept("cluster.txt")));
    assert!(table.contains("12 ranks, on 4 hosts"), "{table}");
}

#[test]
fn documents_still_have_their_fields() {
    for (name, arguments) in [
        ("bench", "bench allreduce --max-bytes 8"),
        ("bench-kv", "bench kv --layers 2 --pages 3"),
        ("bench-lock", "bench lock"),
        ("bench-moe", "bench moe --mode low-latency --tokens 4 --hidden 64"),
        ("bench-overlap", "bench overlap --max-bytes 8"),
        ("bench-reshard", "bench reshard --shape 8x8"),
        ("bench-rpc", "bench rpc"),
        ("plan", "plan allreduce --ranks 4 --bytes 8"),
        ("plan-reshard", "plan reshard --ranks 4 --shape 8x8"),
    ] {
        let (kept, today) = (read(&format!("{name}.json")), document(&mut weftlink(arguments)));
        assert_eq!(today["format_version"], 1, "{name}");
        assert_has_the_fields(&kept, &today, name);
    }
}
