//! A listener's ticket and frames, for fuzzing.

use weftlink_bootstrap::Secret;
use weftlink_transport::fuzz::{Input, socket_with};

use super::ListenerTicket;
use super::exchange::{CONNECTOR, Line, Seal, Speaker};
use crate::endpoint::{Card, Key};
use crate::wire::Nonce;
use crate::{Address, wire};

const KEY: Key = [1; _];
const NONCE: Nonce = [2; _];

pub(crate) fn ticket_seeds() -> Vec<Vec<u8>> {
    let ticket = |socket: &str| ListenerTicket { socket: socket.parse().unwrap(), key: KEY };
    ["127.0.0.1:258", "[::1]:7"].map(|socket| ticket(socket).to_bytes().to_vec()).into()
}

pub(crate) fn ticket(bytes: &[u8]) -> bool {
    ListenerTicket::from_bytes(bytes).inspect(|it| assert_eq!(it.to_bytes(), bytes)).is_ok()
}

/// The first byte says whether cards are signed anew, as by a peer that has the ticket.
pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let address = [&[wire::VERSION][..], &[3; 16], b"\x03tcp\x02lo\x01\x04"].concat();
    let address = Address::from_bytes(&address).unwrap();
    let card = Card { address, key: Some([5; _]), context: 6, lost: Default::default() };
    let seal = Seal::new(&KEY, None);
    let bodies = [seal.challenge(NONCE), seal.card(&card, Speaker::Connector, [NONCE, [7; _]])];
    let frames = bodies.map(|body| [&(body.len() as u32).to_le_bytes(), &body[..]].concat());
    [0, 1].map(|signs| [&[signs], &frames.concat()[..]].concat()).into()
}

pub(crate) fn frames(bytes: &[u8]) -> bool {
    let (mut input, seal) = (Input(bytes), Seal::new(&KEY, None));
    let [signs] = input.flags();
    let (socket, _peer) = socket_with(input.0);
    let (other_end, arrived, unsent) = (([127, 0, 0, 1], 0).into(), Vec::new(), Vec::new());
    let mut line = Line { socket: socket.into(), other_end, arrived, unsent };
    let mut cards = 0;
    while let Ok(body) = line.receive() {
        let mut body = body.expect("the stream has ended, so nothing is awaited");
        let len = u32::from_le_bytes(input.array());
        assert_eq!(body, input.bytes(len as usize));
        if let Ok(nonce) = seal.read_challenge(&body) {
            assert_eq!((nonce, &body), (NONCE, &seal.challenge(NONCE)));
        }
        if let Some((mac, signed)) = body.split_first_chunk_mut().filter(|_| signs) {
            *mac = Secret::from_key(&KEY).sign(&[CONNECTOR, &NONCE, signed]);
        }
        assert!(seal.read_card(&body, Speaker::Listener, NONCE).is_err(), "a card was reflected");
        if let Ok((card, nonce)) = seal.read_card(&body, Speaker::Connector, NONCE) {
            assert_eq!(seal.card(&card, Speaker::Connector, [NONCE, nonce]), body);
            cards += 1;
        }
    }
    cards > 0
}
