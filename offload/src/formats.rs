//! What a server and its clients say, beside its kept samples.

use weftlink_engine::{Address, PeerName};
use weftlink_transport::fuzz::kept::Kept;

use crate::fuzz::DECODERS;
use crate::wire::{Member, Roster, VERSION, read_answer, write_answer};

#[test]
fn they_are_as_kept() {
    let kept = Kept::new(env!("CARGO_MANIFEST_DIR"), VERSION);
    kept.seeds(DECODERS, &["a message to an offload server"]);
    let answer = kept.bytes("an answer", write_answer(Ok(b"contents")));
    assert_eq!(read_answer(PeerName::Rank(0), &answer).unwrap(), b"contents");
    let member = Member { job_rank: 2, host: 3, proxy: Address::from_bytes(&[1; 17]).unwrap() };
    let roster = kept.bytes("a roster", Roster { rank: 0, members: vec![member] }.to_bytes());
    assert_eq!(Roster::from_bytes(&roster).unwrap().to_bytes(), roster);
}
