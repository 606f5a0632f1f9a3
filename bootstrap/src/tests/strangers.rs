use super::*;
use crate::handshake::{CLAIM_BYTES, REFUSAL};

fn assert_job_starts(venue: &Venue, root: Joining) {
    let mut ranks = [venue.start(1), root].map(joined);
    on_each(&mut ranks, |_, rank| assert_eq!(rank.allgather(b"x").unwrap(), [b"x"; 2]));
}

fn assert_dropped(stream: &mut TcpStream) {
    let end = stream.read(&mut [0]).map_err(|cause| cause.kind());
    assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
}

#[test]
fn garbage_and_unfinished_handshakes_do_not_stop_the_job() {
    let venue = Venue::new(2);
    let root = venue.start(0);
    let mut garbage = venue.dial();
    garbage.write_all(&[0xff; 1000]).unwrap();
    assert_dropped(&mut garbage);
    let other_version = handshake::greeting(77, NO_TAG).unwrap();
    let _unfinished = [0, 3, GREETING_BYTES].map(|length| {
        let mut stream = venue.dial();
        stream.write_all(&other_version[..length]).unwrap();
        stream
    });
    drop(venue.dial());
    assert_job_starts(&venue, root);
}

#[test]
fn a_crowd_of_silent_callers_loses_its_oldest() {
    let venue = Venue::new(2);
    let root = venue.start(0);
    let mut crowd: Vec<_> =
        (0..weftlink_transport::max_strangers() + 50).map(|_| venue.dial()).collect();
    assert_dropped(&mut crowd[0]);
    assert_job_starts(&venue, root);
}

#[test]
fn a_replayed_handshake_is_refused() {
    let venue = Venue::new(2);
    let first_root = venue.start(0);
    let (_stream, recording) = venue.pose_as(1, VERSION);
    joined(first_root);

    let root = venue.start(0);
    let mut replay = venue.dial();
    replay.write_all(&recording).unwrap();
    assert!(read(&mut replay, GREETING_BYTES + VERDICT_BYTES).ends_with(&REFUSAL));
    assert_dropped(&mut replay);
    assert_job_starts(&venue, root);
}

#[test]
fn a_root_that_reflects_the_ranks_own_proof_is_refused() {
    let venue = Venue::new(2);
    let rank = venue.start(1);
    let mut stream = venue.pose_as_root();
    let greeting = read(&mut stream, GREETING_BYTES);
    stream.write_all(&greeting).unwrap();
    let claim = read(&mut stream, CLAIM_BYTES);
    stream.write_all(&claim[CLAIM_BYTES - VERDICT_BYTES..]).unwrap();
    assert_eq!(failure(rank), Error::WrongSecret { root: venue.address.to_string() });
}

#[test]
fn a_rank_that_is_dropped_calls_again_and_names_a_foreign_server() {
    let venue = Venue::new(2);
    let rank = venue.start(1);
    drop(venue.pose_as_root());
    let mut stream = venue.pose_as_root();
    stream.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
    assert_eq!(failure(rank), Error::ForeignRoot { root: venue.address.to_string() });
}
