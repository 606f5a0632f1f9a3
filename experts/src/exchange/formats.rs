//! The notices of dispatch and combine, beside their kept samples.

use weftlink_transport::fuzz::kept::Kept;

use super::wire::{Entry, Header, Notice, VERSION, kind};

#[test]
fn they_are_as_kept() {
    let kept = Kept::new(env!("CARGO_MANIFEST_DIR"), VERSION);
    kept.value("kinds", [kind::COUNTS, kind::DISPATCH, kind::COMBINE]);
    let header = Header { kind: 1, tokens: 2, entries: 1, detail: 3, route: 4, drained: [5, 6] };
    let Notice(words) = Notice::new(header, &[Entry { token: 7, expert: 8, weight: 0.5 }]);
    let len = kept.bytes("a notice", bytemuck::cast_slice::<_, u8>(&words)).len();
    let notice = Notice::parse(words, len).unwrap();
    assert_eq!((notice.tokens(), notice.entries()[0].expert), (2, 8));
}
