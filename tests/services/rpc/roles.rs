//! The server that most tests call, and the clients that they kill or stop.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weftlink::rpc::{Config, HandlerError, Method, Request, Responder, RunOn, Server, Service};

use crate::harness::{Fabric, say, wait_for_the_end};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Event {
    Noted,
    Parked,
    Watching,
    Cancelled,
    TransferFailed,
    BigReply,
}

/// Where in the input, how many bytes, and where in the output.
pub(super) type Copying = Method<[usize; 3], ()>;

pub(super) const ADD: Method<(i64, i64), i64> = Method::new("add");
pub(super) const NOTE: Method<(), u64> = Method::new("note");
pub(super) const COUNTED: Method<Event, u64> = Method::new("counted");
pub(super) const TIME_LEFT: Method<(), Duration> = Method::new("time left");
/// It is answered by the next `UNPARK`, with its own argument.
pub(super) const PARK: Method<u32, u32> = Method::new("park");
pub(super) const UNPARK: Method<(), ()> = Method::new("unpark");
/// These end once they are cancelled.
pub(super) const WATCHES: [Method<(), ()>; 2] = [Method::new("watch"), Method::new("poll")];
/// Has the server at this address add.
pub(super) const RELAYS: [Method<String, i64>; 2] = [Method::new("relay"), Method::new("relay 2")];
pub(super) const COPIES: [Copying; 3] =
    [Method::new("copy"), Method::new("copy on a worker"), Method::new("copy in a task")];
pub(super) const PANICS: [Method<(), ()>; 4] =
    [Method::new("p0"), Method::new("p1"), Method::new("p2"), Method::new("p3")];
pub(super) const THREAD: Method<(), String> = Method::new("thread");
pub(super) const CLIENTS: Method<(), usize> = Method::new("clients");

static COUNTS: [AtomicU64; 6] = [const { AtomicU64::new(0) }; _];
static PARKED: Mutex<Vec<(Responder<u32>, u32)>> = Mutex::new(Vec::new());
static SERVER: OnceLock<Server> = OnceLock::new();

fn count(event: Event) -> u64 {
    COUNTS[event as usize].fetch_add(1, SeqCst)
}

fn copy(request: &Request, [from, len, to]: [usize; 3]) -> Result<(), HandlerError> {
    let mut bytes = vec![0u8; len];
    let copied = request.pull(from, &mut bytes).and_then(|()| request.push(to, &bytes));
    Ok(copied.inspect_err(|_| _ = count(Event::TransferFailed))?)
}

/// Unlike `panic!`, it prints nothing.
fn panic_quietly<T>() -> T {
    std::panic::resume_unwind(Box::new("on purpose"))
}

pub(super) fn service(fabric: Fabric) -> Service {
    Service::new()
        .method(ADD, RunOn::Poller, |_, (a, b)| Ok(a.checked_add(b).ok_or("it overflows")?))
        .method(NOTE, RunOn::Poller, |_, ()| Ok(count(Event::Noted)))
        .method(COUNTED, RunOn::Poller, |_, event| Ok(COUNTS[event as usize].load(SeqCst)))
        .method(TIME_LEFT, RunOn::Workers, |request, ()| Ok(request.time_left()))
        .method(THREAD, RunOn::Poller, |_, ()| Ok(format!("{:?}", std::thread::current().id())))
        .method(CLIENTS, RunOn::Workers, |_, ()| Ok(SERVER.wait().clients()))
        .raw("echo", RunOn::Poller, |request| {
            let argument = request.take_argument();
            request.reply(argument);
        })
        .raw("zeros", RunOn::Poller, |request| {
            count(Event::BigReply);
            request.reply(vec![0; str::from_utf8(request.argument()).unwrap().parse().unwrap()]);
        })
        .raw("mute", RunOn::Poller, |_| {})
        .deferred(PARK, |responder, value| {
            PARKED.lock().unwrap().push((responder, value));
            count(Event::Parked);
        })
        .method(UNPARK, RunOn::Workers, |_, ()| {
            let parked = std::mem::take(&mut *PARKED.lock().unwrap());
            parked.into_iter().rev().for_each(|(responder, value)| responder.reply(Ok(value)));
            Ok(())
        })
        .asynchronous(WATCHES[0], async |request, ()| {
            count(Event::Watching);
            request.cancelled().await;
            Ok(_ = count(Event::Cancelled))
        })
        .method(WATCHES[1], RunOn::Workers, |request, ()| {
            count(Event::Watching);
            while !request.is_cancelled() {
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(_ = count(Event::Cancelled))
        })
        .asynchronous(RELAYS[0], async move |request, server| {
            let client = fabric.client().rpc_client(&server)?.with_timeout(request.time_left());
            Ok(client.start(ADD, &(20, 22)).await?)
        })
        .method(RELAYS[1], RunOn::Workers, move |_, server| {
            Ok(fabric.client().rpc_client(&server)?.call(ADD, &(20, 22))?)
        })
        .method(COPIES[0], RunOn::Poller, copy)
        .method(COPIES[1], RunOn::Workers, copy)
        .asynchronous(COPIES[2], async |request, [from, len, to]| {
            count(Event::Watching);
            let halves = [(0, len / 2), (len / 2, len - len / 2)];
            let pulls = halves.map(|(at, len)| (at, request.start_pull(from + at, vec![0u8; len])));
            for (at, pull) in pulls {
                let (pulled, bytes) = pull.await;
                pulled.inspect_err(|_| _ = count(Event::TransferFailed))?;
                request.start_push(to + at, bytes).await.0?;
            }
            Ok(())
        })
        .method(PANICS[0], RunOn::Poller, |_, ()| panic_quietly())
        .method(PANICS[1], RunOn::Workers, |_, ()| panic_quietly())
        .asynchronous(PANICS[2], async |_, ()| panic_quietly())
        .deferred(PANICS[3], |_responder, ()| panic_quietly())
}

pub(crate) fn play(fabric: Fabric, role: &[&str]) {
    let connect = || fabric.client().rpc_client(role[1]).unwrap();
    match role[0] {
        "server" => {
            let config = Config::new().threads(role[2].parse().unwrap()).workers(2);
            let server = fabric.server().rpc_server(role[1], service(fabric), &config).unwrap();
            say(SERVER.get_or_init(|| server).address());
        }
        // It makes its calls, and then never looks at them.
        "sluggard" => {
            let (client, greedy) = (connect(), connect());
            let _watch = client.start(WATCHES[0], &());
            let _lent = client.start_lending(COPIES[2], &[0, 1 << 20, 0], vec![0u8; 1 << 20], ());
            let _flood = [(); 128].map(|()| greedy.start_raw("zeros", "1000000".into()));
            say("started");
            wait_for_the_end();
        }
        "flooder" => {
            let client = connect();
            say("started");
            loop {
                client.send_raw("echo", &[7; 20_000]).unwrap();
            }
        }
        "notes" => {
            let client = connect();
            (0..500).for_each(|_| client.send(NOTE, &()).unwrap());
        }
        "crowd" => {
            let clients = Vec::from_iter((0..role[2].parse().unwrap()).map(|_| connect()));
            for (number, client) in (0..).zip(&clients) {
                assert_eq!(client.call(ADD, &(number, 1)).unwrap(), number + 1);
            }
            say("called");
            wait_for_the_end();
            clients.iter().for_each(|client| _ = client.call(NOTE, &()).unwrap());
        }
        other => panic!("there is no role {other}"),
    }
    wait_for_the_end();
}
