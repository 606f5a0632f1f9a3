//! The names of the settings, so that a misspelt one does not go unnoticed.

use std::io::Write;
use std::sync::{Arc, Once};

use weftlink_transport::Backend;
use weftlink_transport::settings::Settings;

const PREFIX: &str = "WEFTLINK_";
/// Those of docs/settings.md.
const KNOWN: &str = "\
    ALGORITHMS BACKEND DEVICES FAILOVER FLIGHT_DIR GPU_DIRECT HOST_ID KEY_FILE LAUNCHER \
    LOCK_SERVER LOCK_TOKEN LOG LTTNG NCCL_GPU_BUFFERS NCCL_THREAD OFI_LIBRARY OFI_PROVIDER PORTS \
    RAIL_TIMEOUT RANK REGISTRATION_CACHE REPRODUCIBLE ROOT SECRET SHM_READ_FROM SHM_WINDOW SIZE \
    SOCKETS_AFTER SOCKETS_DISCOVERY SOCKETS_PORTS SOCKETS_REPORT STREAM_BUFFER TCP_TIMEOUT \
    TIMEOUT TRACE_SESSION TUNING_FILE URMA_ACK_TIMEOUT URMA_EID_INDEX URMA_LIBRARY URMA_MODE \
    URMA_PRIORITY URMA_TP VERBS_ACK_TIMEOUT VERBS_CONNECT_TIMEOUT VERBS_GID_INDEX VERBS_LIBRARY \
    VERBS_MEMORY_WINDOWS VERBS_RELAXED_ORDERING VERBS_SERVICE_LEVEL VERBS_TRAFFIC_CLASS";

/// Warns once in a process, and in a job only on rank 0. A program with no log gets it on stderr.
pub(crate) fn warn_of_unknown(settings: &Settings, backends: &[Arc<dyn Backend>]) {
    static ONCE: Once = Once::new();
    let text = |name| settings.text(name).ok().flatten();
    if text("WEFTLINK_RANK").is_some_and(|rank| rank != "0") {
        return;
    }
    ONCE.call_once(|| {
        let names = Vec::from_iter(backends.iter().map(|backend| backend.name()));
        for warning in settings.names().filter_map(|name| complaint(name, &names)) {
            if log::log_enabled!(log::Level::Warn) {
                log::warn!("{warning}");
            } else if text("WEFTLINK_LOG").is_none() {
                let _ = writeln!(std::io::stderr(), "weftlink: warning: {warning}");
            }
        }
    });
}

/// A backend from outside may have any settings that start with its name.
fn complaint(variable: &str, backends: &[&str]) -> Option<String> {
    // Only a program can give one without the prefix.
    let name = variable.strip_prefix(PREFIX).unwrap_or(variable);
    let starts = |name: &str, word: &str| name.starts_with(&format!("{}_", word.to_uppercase()));
    let known = || KNOWN.split_whitespace();
    let is_outside = |backend: &&&str| !known().any(|known| starts(known, backend));
    let mut exempt = backends.iter().filter(is_outside).chain(&["test"]);
    let is_known = known().any(|known| known == name) || exempt.any(|word| starts(name, word));
    if is_known && name != variable {
        return None;
    }
    let nearest =
        known().min_by_key(|known| strsim::damerau_levenshtein(known, &name.to_uppercase()))?;
    Some(format!("{variable} is not a setting, and is ignored; the nearest is {PREFIX}{nearest}"))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_misspelt_name_is_shown_with_the_nearest() {
        let backends = ["tcp", "unix"];
        for (name, nearest) in
            [("TIMOUT", "TIMEOUT"), ("backend", "BACKEND"), ("TCP_TIME", "TCP_TIMEOUT")]
        {
            let warning = complaint(&format!("{PREFIX}{name}"), &backends).unwrap();
            assert!(warning.ends_with(&format!(" {PREFIX}{nearest}")), "{warning}");
        }
        for name in ["WEFTLINK_TIMEOUT", "WEFTLINK_UNIX_FOLDER", "WEFTLINK_TEST_LONG"] {
            assert_eq!(complaint(name, &backends), None);
        }
        assert!(complaint("TIMEOUT", &backends).unwrap().ends_with(" WEFTLINK_TIMEOUT"));
    }

    #[test]
    fn the_manual_lists_just_these() {
        let rows = include_str!("../docs/settings.md").lines();
        let listed = rows.filter_map(|row| row.strip_prefix("| `WEFTLINK_")?.split('`').next());
        assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(KNOWN.split_whitespace()));
    }
}
