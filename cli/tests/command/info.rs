//! `weftlink info`.

use crate::job::unreadable_host_id;
use crate::launcher::weftlink;
use crate::printed::succeeds;

#[test]
fn the_version_backends_and_devices_are_listed() {
    let stdout = succeeds(&mut weftlink("info"));
    assert!(stdout.starts_with(concat!("weftlink ", env!("CARGO_PKG_VERSION"), "\n")), "{stdout}");
    for words in ["\nshm: available\n  memfd: ", "\ntcp: available\n  ", "127.0.0.1"] {
        assert!(stdout.contains(words), "{stdout}");
    }
}

#[test]
fn an_unavailable_backend_is_explained_and_is_no_failure() {
    let stdout = succeeds(weftlink("info").env("WEFTLINK_HOST_ID", unreadable_host_id()));
    for words in ["\nshm: unavailable: WEFTLINK_HOST_ID is", "\ntcp: available\n"] {
        assert!(stdout.contains(words), "{stdout}");
    }
}
