//! What an owner of UnifiedBus hardware types, on the stand-in for liburma.

#[path = "../../../tests/common/urma_stand_in.rs"]
mod build;

use self::build::{RELEASES, stand_in};
use crate::launcher::weftlink;
use crate::printed::{fails, succeeds};

const LIBRARY: &str = "WEFTLINK_URMA_LIBRARY";

#[test]
fn info_labels_the_stand_in_and_check_passes_on_it() {
    let library = stand_in(RELEASES[1]);
    let stdout = succeeds(weftlink("info").env(LIBRARY, &library));
    for words in ["\nurma: available\n  udma0", "STAND-IN", "UMDK v25.12.0.B081"] {
        assert!(stdout.contains(words), "{stdout}");
    }
    let stdout = succeeds(weftlink("check --backend urma").env(LIBRARY, &library));
    assert!(stdout.contains(" passed, 0 failed, 2 not offered, on 2 ranks"), "{stdout}");
}

#[test]
fn without_liburma_both_say_so() {
    let stdout = succeeds(weftlink("info").env(LIBRARY, "absent.so"));
    assert!(stdout.contains("\nurma: unavailable: cannot load liburma"), "{stdout}");
    fails(weftlink("check --backend urma").env(LIBRARY, "absent.so"), 1, "cannot load liburma");
}
