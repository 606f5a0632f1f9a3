//! A launcher that has said all its replies in advance.

use std::io::Read;
use std::os::fd::AsRawFd;

use weftlink_transport::fuzz::{Input, socket_with};

use super::*;

const ID: [u8; JobId::BYTES] = [0xc3; _];
const TIMEOUT: Duration = Duration::from_secs(60);

fn round(rank: usize) -> Round {
    Round { rank, size: 4, key: "id-1".to_owned(), timeout: TIMEOUT }
}

/// The first byte is the rank.
pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let seed = |rank, put| {
        format!(
            "{rank}cmd=response_to_init pmi_version=1 rc=0\ncmd=my_kvsname kvsname=kvs_1\n{put}\
             cmd=barrier_out\ncmd=get_result rc=0 msg=success value=00ff\n"
        )
    };
    vec![seed('\0', "cmd=put_result rc=0\n").into(), seed('\x01', "").into()]
}

pub(crate) fn replies(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let round = round(input.choice([0, 1]));
    let (socket, mut launcher) = socket_with(input.0);
    let id = Client::greet(socket.as_raw_fd(), TIMEOUT)
        .and_then(|client| client.map(|mut it| it.broadcast(&round, ID)).transpose());

    // No reply may add a request, or lengthen one beyond what a launcher reads.
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    let mut requests = String::new();
    launcher.read_to_string(&mut requests).unwrap();
    assert!(requests.lines().count() <= 5 - round.rank, "{requests}");
    assert!(requests.lines().all(|it| it.starts_with("cmd=") && it.len() < MAX_LINE_BYTES));
    match id {
        Ok(Some(id)) => {
            let said = String::from_utf8_lossy(bytes).to_ascii_lowercase();
            assert!(said.contains(&format!("value={}", hex::encode(id))));
            return true;
        }
        Ok(None) => {}
        Err(error) => assert!(!error.to_string().contains(&hex::encode(&ID[..8])), "{error}"),
    }
    false
}

pub(crate) fn roll_seeds() -> Vec<Vec<u8>> {
    let (signed, absent) = ("cmd=lookup_result port=here\n", "cmd=lookup_result rc=1\n");
    vec![[signed, absent, signed, signed, absent].concat().into()]
}

pub(crate) fn roll(bytes: &[u8]) -> bool {
    let (socket, _launcher) = socket_with(bytes);
    let client = Client { socket: socket.into(), deadline: Deadline::after(TIMEOUT) };
    match client.call_roll(&round(1), "roll") {
        Trouble::Other(Error::Timeout { missing, .. }) => {
            assert!(!missing.is_empty() && missing.iter().all(|&rank| rank < 4));
            true
        }
        trouble => {
            assert!(matches!(trouble, Trouble::Late));
            false
        }
    }
}
