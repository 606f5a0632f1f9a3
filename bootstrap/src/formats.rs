//! The formats of start-up, beside their kept samples.

use weftlink_transport::fuzz::kept::Kept;
use weftlink_transport::settings::Settings;

use crate::fuzz::DECODERS;
use crate::handshake::{self, Greetings, VERSION};
use crate::{Secret, key_file};

fn kept() -> Kept {
    Kept::new(env!("CARGO_MANIFEST_DIR"), VERSION)
}

#[test]
fn frames_and_names_are_as_kept() {
    kept().seeds(DECODERS, &["start-up frames", "a contact", "a job's id", "rank 0's note"]);
}

#[test]
fn the_handshake_is_as_kept() {
    let (kept, secret) = (kept(), Secret::from_key(&[1; _]).for_job(b"job"));
    let greeting = |nonce| {
        let mut greeting = handshake::greeting(VERSION, *b"its tag.").unwrap();
        greeting.last_chunk_mut::<24>().unwrap().fill(nonce);
        greeting
    };
    let greetings = Greetings { rank: kept.bytes("a greeting", greeting(2)), root: greeting(3) };
    assert_eq!(handshake::version(&greetings.rank), VERSION);
    assert_eq!(handshake::tag(&greetings.rank), *b"its tag.");
    let claim = kept.bytes("a claim", greetings.claim(&secret, 4, 5));
    assert_eq!(handshake::place(&claim), (4, 5));
    let verdict = kept.bytes("a verdict", greetings.verdict(&secret, &claim).unwrap());
    assert!(greetings.is_accepted(&secret, &claim, &verdict));
}

#[test]
fn a_key_file_of_version_1_gives_the_same_secret() {
    let folder = tempfile::tempdir().unwrap();
    let text = format!("weftlink-key-1-{}\n", "0123456789abcdef".repeat(4));
    let file = key_file::draft(&folder.path().join("key"), text.as_bytes()).unwrap();
    let mut settings = Settings::default();
    settings.set("WEFTLINK_KEY_FILE", file.path());
    let signature = key_file::read_or_create(&settings).unwrap().sign(&[b"one", b"two"]);
    Kept::new(env!("CARGO_MANIFEST_DIR"), 1).bytes("a key file's signature", signature);
}
