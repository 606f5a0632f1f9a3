//! Starting from an id, or from an allgather.

use std::sync::{Barrier, Mutex};
use std::thread;

use weftlink_transport::settings::Settings;

use super::PATIENCE;
use crate::start::Venue;
use crate::{Audience, Error, JobId, Reach, Start};

fn with(name: &str, value: impl Into<std::ffi::OsString>) -> Settings {
    let mut settings = Settings::default();
    settings.set(name, value);
    settings
}

fn new_id() -> JobId {
    JobId::new(Reach::ThisHost, &Settings::default()).unwrap()
}

fn from_id(id: &JobId, rank: usize, size: usize) -> Result<Start, Error> {
    Start::from_id(id, (rank, size), Audience::Job, &Settings::default())
}

/// Threads with a real allgather, of which `settings` and `claims` say what each is given.
fn through_allgather(claims: &[usize], settings: &Settings) -> Vec<Result<Start, Error>> {
    let (size, barrier) = (claims.len(), Barrier::new(claims.len()));
    let shares = Mutex::new(vec![Vec::new(); size]);
    let start = |rank: usize| {
        let mut allgather = |mine: &[u8], all: &mut [u8]| {
            shares.lock().unwrap()[rank] = mine.to_vec();
            barrier.wait();
            all.copy_from_slice(&shares.lock().unwrap().concat());
            barrier.wait();
            Ok(())
        };
        Start::from_allgather(&mut allgather, (claims[rank], size), Audience::Job, settings)
    };
    thread::scope(|scope| {
        let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || start(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn assert_meet(starts: impl IntoIterator<Item = Start>) {
    let meet = |start: Start| {
        let (rank, size) = (start.job().rank as u8, start.job().size as u8);
        let ranks = start.join(PATIENCE).unwrap().allgather(&[rank]).unwrap();
        assert_eq!(ranks.concat(), Vec::from_iter(0..size));
    };
    thread::scope(|scope| {
        starts.into_iter().for_each(|start| drop(scope.spawn(move || meet(start))))
    });
}

#[test]
fn an_id_travels_as_bytes_or_as_text_and_starts_one_job() {
    let id = new_id();
    let text = format!(" {}\r\n", id.to_string().to_uppercase());
    let copies = [id.clone(), JobId::from_bytes(&id.to_bytes()).unwrap(), text.parse().unwrap()];
    assert_meet([0, 1, 2].map(|rank| from_id(&copies[rank], rank, 3).unwrap()));
    assert!(from_id(&id, 0, 3).unwrap_err().to_string().contains("used it already"));
    assert!(!format!("{id:?}").contains(&id.to_string()[16..32]));
    assert_meet([from_id(&new_id(), 0, 1).unwrap()]);
}

#[test]
fn a_garbage_id_is_refused_with_the_cause() {
    let id = new_id();
    let mut later = id.to_bytes();
    later[7] = 2;
    for (outcome, cause) in [
        (JobId::from_bytes(&[0; 128]), "did not make it"),
        (JobId::from_bytes(&id.to_bytes()[..127]), "127 bytes"),
        (JobId::from_bytes(&later), "version 2"),
        (JobId::from_bytes(&[&id.to_bytes()[..40], &[0xff; 88]].concat()), "contact"),
        (id.to_string()[2..].parse(), "256 hexadecimal digits"),
        ("é".repeat(128).parse(), "256 hexadecimal digits"),
    ] {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains("id is not valid") && message.contains(cause), "{message}");
    }
    for (rank, size) in [(2, 2), (0, 0), (0, usize::MAX)] {
        assert_eq!(from_id(&id, rank, size).unwrap_err(), Error::NoSuchRank { rank, size });
    }
}

#[test]
fn an_id_is_not_enough_once_the_user_has_a_secret_or_the_channel_is_public() {
    let (id, home) = (new_id(), tempfile::tempdir().unwrap());
    let proof = |id, audience, settings: &Settings| {
        Start::from_id(id, (1, 2), audience, settings).unwrap().job().secret.sign(&[])
    };
    let key_file = with("WEFTLINK_KEY_FILE", home.path().join("key"));
    let alone = proof(&id, Audience::Job, &key_file);
    assert!(!home.path().join("key").exists());
    let public = proof(&id, Audience::Anyone, &key_file);
    let key = std::fs::read_to_string(home.path().join("key")).unwrap();
    assert_eq!(proof(&id, Audience::Job, &with("WEFTLINK_SECRET", key)), public);
    assert_ne!(public, alone);
    assert_ne!(proof(&new_id(), Audience::Anyone, &key_file), public);
}

#[test]
fn an_allgather_starts_a_job_that_stays_on_loopback() {
    let starts = through_allgather(&[0, 1, 2], &Settings::default());
    let Ok(Start { venue: Venue::Call(contact), .. }) = &starts[1] else { panic!("{starts:?}") };
    assert!(contact.to_string().starts_with("127.0.0.1"), "{contact}");
    assert_meet(starts.into_iter().map(Result::unwrap));
}

#[test]
fn an_allgather_that_fails_or_does_nothing_is_an_error() {
    for (result, cause) in [(Err("no route".to_owned()), "no route"), (Ok(()), "part 0")] {
        let mut allgather = |_: &[u8], _: &mut [u8]| result.clone();
        let start =
            Start::from_allgather(&mut allgather, (1, 2), Audience::Job, &Settings::default());
        let message = start.unwrap_err().to_string();
        assert!(message.contains("allgather failed") && message.contains(cause), "{message}");
    }
}

#[test]
fn every_rank_hears_of_a_duplicate_rank_or_of_a_root_that_cannot_listen() {
    for start in through_allgather(&[0, 1, 1], &Settings::default()) {
        assert!(start.unwrap_err().to_string().contains("did not come from rank 2 of 3"));
    }
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let starts = through_allgather(&[0, 1], &with("WEFTLINK_PORTS", format!("{port}-{port}")));
    assert!(starts[0].as_ref().unwrap_err().to_string().contains("WEFTLINK_PORTS"), "{starts:?}");
    assert_eq!(starts[1].as_ref().unwrap_err(), &Error::RankLeft { rank: 0 });
}
