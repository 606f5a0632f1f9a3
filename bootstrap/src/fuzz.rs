//! The decoders of start-up, for fuzzing.

use std::time::Duration;

use weftlink_transport::fuzz::{Decoder, socket_with};

use crate::connection::Connection;
use crate::launcher::fuzz as launcher;
use crate::lobby::fuzz as lobby;
use crate::wire::Frame;
use crate::{Contact, Error, JobId, MAX_SHARE_BYTES};

pub const DECODERS: &[Decoder] = &[
    Decoder::new(("handshake", "start-up frames"), frame_seeds, frames).within(3 * MAX_SHARE_BYTES),
    Decoder::new(("handshake", "a caller"), lobby::seeds, lobby::caller)
        .within(3 * MAX_SHARE_BYTES),
    Decoder::new(("addresses", "a contact"), contact_seeds, contact),
    Decoder::new(("addresses", "a job's id"), id_seeds, id),
    Decoder::new(("addresses", "rank 0's note"), launcher::note_seeds, launcher::note),
    Decoder::new(("pmi", "PMI replies"), launcher::pmi::seeds, launcher::pmi::replies),
    Decoder::new(("pmi", "PMI's roll"), launcher::pmi::roll_seeds, launcher::pmi::roll),
    Decoder::new(("pmi", "Slurm's nodes"), launcher::node_seeds, launcher::nodes),
];

weftlink_transport::sample_in_tests!(DECODERS);

fn frame_seeds() -> Vec<Vec<u8>> {
    let (address, after) = ("[::1]:7".parse().unwrap(), Duration::from_secs(1));
    let frames = [
        Frame::Join(address),
        Frame::Adopted { depth: 2 },
        Frame::Redirect(3, address),
        Frame::Moved(true),
        Frame::Welcome(vec![address.ip(), [127, 0, 0, 1].into()]),
        Frame::Share(1, b"share".to_vec()),
        Frame::OutOfTime(after),
        Frame::Failure(Error::timeout(after, 1..4, true)),
        Frame::Failure(Error::SizeMismatch { rank: 1, size: 2, root_size: 3 }),
        Frame::Failure(Error::VersionMismatch { rank: 1, version: 2, root_version: 1 }),
    ];
    frames.windows(2).map(|pair| pair.iter().flat_map(Frame::encode).collect()).collect()
}

fn frames(bytes: &[u8]) -> bool {
    let (socket, _peer) = socket_with(bytes);
    let (mut connection, mut used) = (Connection::on_unix(socket), 0);
    while let Ok(frame) = connection.take_frame(1) {
        let frame = frame.expect("the stream has ended, so nothing is awaited");
        if let Frame::Failure(error) = &frame {
            assert!(!error.to_string().is_empty());
        }
        let encoded = frame.encode();
        assert_eq!(Frame::length(&encoded), Frame::length(&bytes[used..]));
        assert_eq!(Frame::decode(&encoded), Some(frame));
        used += encoded.len();
    }
    used == bytes.len()
}

fn contact_seeds() -> Vec<Vec<u8>> {
    let ips = ["127.0.0.1", "::1"].map(|ip| ip.parse().unwrap());
    [2, 20].map(|times| Contact::new([7; _], 258, ips.repeat(times)).to_bytes().to_vec()).into()
}

fn contact(bytes: &[u8]) -> bool {
    let Ok(contact) = Contact::from_bytes(bytes) else { return false };
    assert_eq!(contact.to_bytes(), bytes);
    assert!(!contact.to_string().is_empty());
    true
}

fn id_seeds() -> Vec<Vec<u8>> {
    let bytes = [&b"WEFTJOB\x01"[..], &[9; 32], &contact_seeds()[0]].concat();
    vec![hex::encode(&bytes).into(), bytes]
}

fn id(bytes: &[u8]) -> bool {
    let from_bytes = JobId::from_bytes(bytes).inspect(|id| assert_eq!(id.to_bytes(), bytes));
    let text = String::from_utf8_lossy(bytes);
    let is_spelt = |id: &JobId| assert!(id.to_string().eq_ignore_ascii_case(text.trim()));
    from_bytes.is_ok() | text.parse().inspect(is_spelt).is_ok()
}
