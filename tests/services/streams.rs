//! Byte streams.

use std::future::poll_fn;
use std::io::{ErrorKind, Read, Write};
use std::pin::Pin;

use futures_io::{AsyncRead, AsyncWrite};
use weftlink::stream::Stream;

use crate::common::scaled;
use crate::harness::{ANY_PORT, Fabric, PATIENCE, Process, block_on, milliseconds, say};
use crate::harness::{reserve_address, wait_for_the_end};

const BUFFER: usize = 64 << 10;

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

pub(crate) fn play(fabric: Fabric, words: &[&str]) {
    let builder = fabric.server().setting("WEFTLINK_STREAM_BUFFER", BUFFER);
    let listener = builder.stream_listener(ANY_PORT).unwrap();
    say(listener.address());
    let (mut stream, _) = listener.accept().unwrap();
    match words[0] {
        "echo" => {
            let count = std::io::copy(&mut &stream, &mut &stream).unwrap();
            write!(stream, "{count}").unwrap();
        }
        "hold" => {
            stream.write_all(&random_bytes(BUFFER)).unwrap();
            stream.flush().unwrap();
            say("sent");
            let (mut other, _) = listener.accept().unwrap();
            other.write_all(b"other").unwrap();
            wait_for_the_end();
        }
        role => panic!("no role {role}"),
    }
}

fn connect(fabric: Fabric, address: &str) -> Stream {
    let mut stream = fabric.client().stream_to(address).unwrap();
    stream.set_timeout(Some(PATIENCE));
    stream
}

/// What the echo server sends back: the bytes, and after their end their number.
fn echo_of(bytes: &[u8]) -> Vec<u8> {
    [bytes, bytes.len().to_string().as_bytes()].concat()
}

#[test]
fn each_direction_ends_by_itself_with_every_byte_in_order() {
    Fabric::for_each(|fabric| {
        let server = Process::start(fabric, &["stream", "echo"]);
        let (stream, bytes) = (connect(fabric, &server.hear()), random_bytes(scaled(16 << 20, 0)));
        let mut echoed = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let (mut random, mut left) = (fastrand::Rng::with_seed(1), &bytes[..]);
                while !left.is_empty() {
                    let longest = [10, 5000, 300_000][random.usize(..3)];
                    let len = random.usize(..longest);
                    left = &left[(&stream).write(&left[..len.min(left.len())]).unwrap()..];
                }
                stream.finish().unwrap();
                assert_eq!((&stream).write(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
            });
            (&stream).read_to_end(&mut echoed).unwrap();
        });
        assert!(echoed == echo_of(&bytes));
        server.finish();
    });
}

#[test]
fn one_task_reads_and_writes_without_blocking() {
    Fabric::for_each(|fabric| {
        let server = Process::start(fabric, &["stream", "echo"]);
        let (mut stream, bytes) =
            (connect(fabric, &server.hear()), random_bytes(scaled(8 << 20, 0)));
        let (mut left, mut echoed, mut buffer) = (&bytes[..], Vec::<u8>::new(), vec![0; 50_000]);
        block_on(poll_fn(|context| {
            while !left.is_empty()
                && let std::task::Poll::Ready(count) =
                    Pin::new(&mut stream).poll_write(context, left)
            {
                left = &left[count.unwrap()..];
            }
            if left.is_empty() {
                let _ = Pin::new(&mut stream).poll_close(context).map(Result::unwrap);
            }
            loop {
                match std::task::ready!(Pin::new(&mut stream).poll_read(context, &mut buffer)) {
                    Ok(0) => return std::task::Poll::Ready(()),
                    count => echoed.extend(&buffer[..count.unwrap()]),
                }
            }
        }));
        assert!(echoed == echo_of(&bytes));
        server.finish();
    });
}

#[test]
fn a_stream_that_is_not_read_stops_its_writer_and_no_other() {
    Fabric::for_each(|fabric| {
        let server = Process::start(fabric, &["stream", "hold"]);
        let address = server.hear();
        let mut stream = connect(fabric, &address);
        stream.write_all(&[0; BUFFER]).unwrap();
        stream.set_timeout(Some(milliseconds(50)));
        assert_eq!(stream.write(&[0]).unwrap_err().kind(), ErrorKind::TimedOut);
        let mut word = [0; 5];
        connect(fabric, &address).read_exact(&mut word).unwrap();
        assert_eq!(&word, b"other");
        server.finish();
    });
}

#[test]
fn a_dropped_end_gives_end_of_file_and_then_a_broken_pipe() {
    Fabric::for_each(|fabric| {
        let listener = fabric.server().stream_listener(ANY_PORT).unwrap();
        let mut stream = connect(fabric, &listener.address().to_string());
        let (mut accepted, ip) = block_on(listener.accept_async()).unwrap();
        assert!(ip.is_loopback());
        accepted.write_all(b"last").unwrap();
        drop((accepted, listener));
        assert_eq!(std::io::read_to_string(&stream).unwrap(), "last");
        assert_eq!(stream.write(b"late").unwrap_err().kind(), ErrorKind::BrokenPipe);
    });
}

#[test]
fn a_missing_listener_or_another_secret_is_an_error() {
    let (fabric, (_reserved, nobody)) = (Fabric("shm"), reserve_address());
    let listener = fabric.server().stream_listener(ANY_PORT).unwrap();
    let stranger = fabric.client().secret("the secret of somebody else");
    for outcome in
        [fabric.client().stream_to(&nobody), stranger.stream_to(&listener.address().to_string())]
    {
        assert!(matches!(outcome, Err(weftlink::Error::NoConnection { .. })), "{outcome:?}");
    }
}

mod faults {
    use super::*;

    #[test]
    fn a_killed_peer_gives_what_it_had_flushed_and_then_a_reset() {
        Fabric::for_each(|fabric| {
            let server = Process::start(fabric, &["stream", "hold"]);
            let (mut stream, mut bytes) = (connect(fabric, &server.hear()), Vec::new());
            assert_eq!(server.hear(), "sent");
            drop(server);
            let error = stream.read_to_end(&mut bytes).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{error}");
            assert!(bytes == random_bytes(BUFFER));
            assert_eq!(stream.write(b"late").unwrap_err().kind(), ErrorKind::ConnectionReset);
        });
    }
}
