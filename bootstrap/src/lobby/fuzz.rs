//! What a caller says to a lobby. The first byte says whether its claim is to be signed for it.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use weftlink_transport::fuzz::Input;

use super::*;
use crate::handshake::NO_TAG;

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let join = Frame::Join("127.0.0.1:7".parse().unwrap()).encode();
    let seed = |version: u32| {
        let greeting = [MAGIC, &version.to_le_bytes(), &[0; 32]].concat();
        [&[1][..], &greeting, &[1, 0, 0, 0, 2, 0, 0, 0], &[0; 32], &join].concat()
    };
    vec![seed(VERSION), seed(VERSION + 1)]
}

pub(crate) fn caller(bytes: &[u8]) -> bool {
    let (mut input, secret) = (Input(bytes), Secret::from_key(&[1; 32]));
    let [is_signed] = input.flags();
    let (socket, mut peer) = UnixStream::pair().unwrap();
    let (connection, awaited) = (Connection::on_unix(socket), Awaited::Greeting);
    let mut lobby = Lobby::new(Vec::new(), &secret, NO_TAG);
    let rank = input.bytes(GREETING_BYTES).to_vec();
    peer.write_all(&rank).unwrap();
    let mut progress = lobby.hear(Caller { connection, awaited, since: Instant::now() });
    let Ok(Progress::Waiting(Caller { awaited: Awaited::Claim(_), .. })) = progress else {
        assert!(rank.len() < GREETING_BYTES || !rank.starts_with(MAGIC));
        return false;
    };

    let mut greetings = Greetings { rank, root: vec![0; GREETING_BYTES] };
    peer.read_exact(&mut greetings.root).unwrap();
    let unsigned = input.array::<CLAIM_BYTES>();
    let (rank, size) = handshake::place(&unsigned);
    let claim = if is_signed { greetings.claim(&secret, rank, size) } else { unsigned.into() };
    peer.write_all(&[&claim, input.0].concat()).unwrap();
    peer.shutdown(std::net::Shutdown::Write).unwrap();
    while let Ok(Progress::Waiting(caller)) = progress {
        progress = lobby.hear(caller);
    }

    let mut verdict = REFUSAL;
    peer.read_exact(&mut verdict).unwrap();
    assert_eq!(verdict != REFUSAL, is_signed);
    assert_eq!(greetings.is_accepted(&secret, &claim, &verdict), is_signed);
    assert!(!greetings.is_accepted(&secret, &claim, input.0));
    let Ok(Progress::Proved(arrival)) = progress else { return false };
    assert_eq!((is_signed, arrival.rank, arrival.size), (true, rank, size));
    true
}
