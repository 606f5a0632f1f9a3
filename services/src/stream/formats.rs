//! The messages of streams and sockets, beside their kept samples.

use weftlink_transport::fuzz::kept::Kept;

use super::wire::{Header, Signals, StreamId, VERSION};

#[test]
fn they_are_as_kept() {
    let kept = Kept::new(env!("CARGO_MANIFEST_DIR"), VERSION);
    kept.seeds(crate::fuzz::DECODERS, &["a socket's greeting"]);
    let to = StreamId::new(1, 2);
    let headers = [
        Header::Open(StreamId::new(3, 4)),
        Header::Credit(5),
        Header::Data(6),
        Header::Return,
        Header::Signal(Signals::GONE),
        Header::Padding,
    ];
    let words = headers.map(|header| header.encode(to));
    kept.value("headers of streams", words);
    assert_eq!(
        words.map(|(tag, stamp)| Header::decode(tag, stamp)),
        headers.map(|it| Some((it, to)))
    );
    let signals = [
        Signals::FINISH,
        Signals::CLOSE,
        Signals::GONE,
        Signals::LEAVE,
        Signals::RETURNED,
        Signals::SETTLED,
    ];
    kept.value("signals of streams", signals.map(|it| it.bits()));
}
