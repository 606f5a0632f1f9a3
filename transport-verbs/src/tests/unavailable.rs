//! What a user is told where the backend cannot run. These hold on any host.

use weftlink_transport::{Backend, ErrorKind};

use super::options;
use crate::Verbs;

fn refusal(settings: &[(&str, &str)], kind: ErrorKind) -> String {
    let error = Verbs.open_preferred(&options(settings)).err().unwrap();
    assert_eq!(error.kind(), kind, "{error}");
    error.to_string()
}

#[test]
fn a_missing_or_wrong_library_names_the_package() {
    for (library, cause) in [("libabsent.so", "libabsent.so"), ("libc.so.6", "undefined symbol")] {
        let message = refusal(&[("WEFTLINK_VERBS_LIBRARY", library)], ErrorKind::Unavailable);
        assert!(message.contains(cause) && message.contains("install rdma-core"), "{message}");
    }
}

#[test]
fn a_missing_device_is_explained() {
    let has_devices =
        std::fs::read_dir("/dev/infiniband").is_ok_and(|mut all| all.next().is_some());
    let expected = if has_devices { "name one of" } else { "no RDMA device; check `ibv_devices`" };
    let message = refusal(&[("WEFTLINK_DEVICES", "absent0")], ErrorKind::Unavailable);
    assert!(message.contains(expected), "{message}");
}

#[test]
fn a_bad_setting_is_named() {
    for (name, value) in [
        ("WEFTLINK_VERBS_GID_INDEX", "-1"),
        ("WEFTLINK_VERBS_SERVICE_LEVEL", "16"),
        ("WEFTLINK_VERBS_TRAFFIC_CLASS", "256"),
        ("WEFTLINK_VERBS_RELAXED_ORDERING", "2"),
        ("WEFTLINK_VERBS_MEMORY_WINDOWS", "2"),
        ("WEFTLINK_VERBS_ACK_TIMEOUT", "0"),
        ("WEFTLINK_VERBS_CONNECT_TIMEOUT", "soon"),
    ] {
        let message = refusal(&[(name, value)], ErrorKind::Invalid);
        assert!(message.starts_with(&format!("{name} is {value:?}, but must be")), "{message}");
    }
}
