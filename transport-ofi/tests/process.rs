//! Checks that concern a whole process, or need a second one. They run one after the other.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use common::{HEADER, Pair, await_event, eventually, open};
use weftlink_transport::{ErrorKind, Event, Post, SendOptions, Token, Transport};

const PROVIDERS: [&str; 3] = ["tcp", "shm", "sockets"];
const WITH_TOKEN: SendOptions = SendOptions::new(Some(Token(0)), false);
const LAST_MESSAGES: usize = 20;

struct Counting;
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn main() {
    // cargo-nextest asks every test program what it holds.
    let has = |flag: &str| std::env::args().any(|argument| argument == flag);
    if has("--list") {
        if !has("--ignored") {
            println!("process: test");
        }
        return;
    }
    if let Ok(provider) = std::env::var("PEER_PROVIDER") {
        send_and_stall(&provider);
    }
    signal_handlers_stay_as_they_were();
    for provider in PROVIDERS {
        println!("checking {provider}");
        a_warm_small_send_allocates_nothing(provider);
        a_busy_peer_lives_and_a_killed_one_closes_after_its_last_message(provider);
    }
}

/// This has to come first, because libfabric installs its handlers only once.
fn signal_handlers_stay_as_they_were() {
    let handler = |signal| {
        // SAFETY: zeros are a valid `sigaction`, and the call only fills it in.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        }
    };
    let before: Vec<_> = (1..32).map(handler).collect();
    let _open = PROVIDERS.map(Pair::new);
    assert_eq!((1..32).map(handler).collect::<Vec<_>>(), before);
}

fn a_warm_small_send_allocates_nothing(provider: &str) {
    let mut pair = Pair::new(provider);
    let mut allocations_in = |messages| {
        let before = ALLOCATIONS.load(Relaxed);
        for _ in 0..messages {
            pair.deliver(&[7; 8], WITH_TOKEN);
        }
        ALLOCATIONS.load(Relaxed) - before
    };
    allocations_in(100);
    assert_eq!(allocations_in(500), 0);
}

/// The peer's side. It links to the address on its input, and says when it makes no more calls.
fn send_and_stall(provider: &str) -> ! {
    let (mut transport, mut address) = (open(provider), Vec::new());
    std::io::stdin().read_to_end(&mut address).unwrap();
    let link = transport.connect(&address).unwrap();
    for _ in 0..LAST_MESSAGES {
        let post = eventually(|| {
            transport.maintain();
            transport.poll();
            Some(transport.send(link, &HEADER, b"last", WITH_TOKEN).unwrap())
                .filter(|&post| post != Post::Busy)
        });
        if post == Post::Pending {
            await_event(&mut *transport, |event| match event {
                Event::Completed { result, .. } => Some(result),
                _ => None,
            })
            .unwrap();
        }
    }
    println!();
    std::thread::sleep(Duration::from_secs(60));
    panic!("nobody killed the peer");
}

struct Peer(Child);

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
        // SAFETY: it has no preconditions.
        let user = unsafe { libc::getuid() };
        // The `shm` provider leaves this behind.
        let _ = std::fs::remove_file(format!("/dev/shm/{}:{user}:0", self.0.id()));
    }
}

fn a_busy_peer_lives_and_a_killed_one_closes_after_its_last_message(provider: &str) {
    for is_busy_first in [true, false] {
        let mut transport = open(provider);
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env("PEER_PROVIDER", provider).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut peer = Peer(command.spawn().unwrap());
        peer.0.stdin.take().unwrap().write_all(transport.address()).unwrap();
        let mut output = peer.0.stdout.take().unwrap();
        let stalled = std::thread::spawn(move || output.read_exact(&mut [0]).unwrap());

        let mut received = 0;
        // Where the provider lets the peer finish alone, its messages are left waiting.
        let can_finish_alone = provider != "sockets" && !is_busy_first;
        while !stalled.is_finished() {
            if !(can_finish_alone && received > 0) {
                assert_eq!(step(&mut *transport, &mut received), None);
            }
            std::thread::yield_now();
        }
        stalled.join().unwrap();
        let since = Instant::now();
        while is_busy_first && since.elapsed() < Duration::from_secs(1) {
            assert_eq!(step(&mut *transport, &mut received), None, "a busy peer was given up");
            std::thread::sleep(Duration::from_millis(1));
        }
        drop(peer);
        // However long it is not polled, the transport must not take that for silence.
        for _ in 0..2 {
            transport.maintain();
            std::thread::sleep(Duration::from_millis(300));
        }
        assert_eq!(eventually(|| step(&mut *transport, &mut received)), ErrorKind::Closed);
        assert_eq!(received, LAST_MESSAGES);
    }
}

/// Counts a message, or gives the cause of a close.
fn step(transport: &mut dyn Transport, received: &mut usize) -> Option<ErrorKind> {
    transport.maintain();
    match transport.poll()? {
        Event::Message { .. } => *received += 1,
        Event::Closed { cause, .. } => return Some(cause.kind()),
        _ => {}
    }
    None
}
