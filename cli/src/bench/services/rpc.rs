//! Calls, beside the same traffic as the engine's own messages.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, PoisonError};

use weftlink::Communicator;
use weftlink::rpc::{Config, Method, RunOn, Service};

use super::report::Row;
use super::{Bench, CLIENT, Case, SERVER, of_client, pipeline};
use crate::bench::data::{Pattern, count_wrong, poison};
use crate::error::Result;

const EMPTY: Method<(), ()> = Method::new("empty");
const NEXT: Method<u64, u64> = Method::new("next");
/// Pulls the whole input. It is told whether to check it, and gives the number of wrong bytes.
const PULL: Method<bool, u64> = Method::new("pull");

const LARGE: usize = 1 << 20;
/// How many large messages or arguments are in flight.
const DEPTH: u64 = 4;

fn expected(index: usize) -> u8 {
    Pattern::new(LARGE, 1).value(CLIENT, index)
}

fn buffer(spare: Option<Vec<u8>>, is_checked: bool) -> Vec<u8> {
    let mut buffer = spare.unwrap_or_default();
    if is_checked || buffer.is_empty() {
        poison(&mut buffer, LARGE);
    }
    buffer
}

fn service() -> Service {
    let spare = Mutex::new(Vec::new());
    Service::new()
        .method(EMPTY, RunOn::Poller, |_, ()| Ok(()))
        .method(NEXT, RunOn::Poller, |_, number| Ok(number + 1))
        .asynchronous(PULL, async move |request, is_checked| {
            let spare = || spare.lock().unwrap_or_else(PoisonError::into_inner);
            let buffer = buffer(spare().pop(), is_checked);
            let (pulled, buffer) = request.start_pull(0, buffer).await;
            let wrong = if is_checked { count_wrong(&buffer, expected) } else { 0 };
            spare().push(buffer);
            Ok(pulled.map(|()| wrong)?)
        })
}

fn ping_pong(world: &Communicator, count: u64) -> Result<u64> {
    for _ in 0..count {
        if world.rank() == CLIENT {
            world.send::<u8>(&[], SERVER, 0)?;
            world.recv::<u8>(&mut [], SERVER, 0)?;
        } else {
            world.recv::<u8>(&mut [], CLIENT, 0)?;
            world.send::<u8>(&[], CLIENT, 0)?;
        }
    }
    Ok(0)
}

fn stream(
    world: &Communicator,
    data: &[u8],
    spare: &RefCell<Vec<Vec<u8>>>,
    count: u64,
) -> Result<u64> {
    if world.rank() == CLIENT {
        world.scope(|scope| (0..count).try_for_each(|_| scope.send(data, SERVER, 0).map(drop)))?;
        world.recv::<u8>(&mut [], SERVER, 0)?;
        return Ok(0);
    }
    let start = |_| world.start_recv(buffer(spare.borrow_mut().pop(), count == 1), CLIENT, 0);
    let wrong = pipeline((count, DEPTH), start, |_, request| {
        let (received, buffer) = request.wait();
        let wrong = if count == 1 { count_wrong(&buffer, expected) } else { 0 };
        spare.borrow_mut().push(buffer);
        Ok(received.map(|_| wrong)?)
    })?;
    world.send::<u8>(&[], CLIENT, 0)?;
    Ok(wrong)
}

pub(super) fn measure(bench: &Bench<'_>) -> Result<(String, Vec<Row>)> {
    let serve = || bench.builder.clone().rpc_server(&bench.listen_at, service(), &Config::new());
    let server = (!bench.is_client()).then(serve).transpose()?;
    let address = bench.share(server.as_ref().map(|server| server.address()))?;
    let client = address.map(|address| bench.builder.clone().rpc_client(&address)).transpose()?;
    let (client, world) = (client.as_ref(), bench.world);
    let (data, spare) = (Arc::new(Vec::from_iter((0..LARGE).map(expected))), RefCell::default());
    let rows = bench.measure(vec![
        Case {
            name: "engine ping-pong",
            bytes: 0,
            work: Box::new(|count| ping_pong(world, count)),
        },
        of_client(("empty call", 0), client, |client, count| {
            Ok((0..count).try_for_each(|_| client.call(EMPTY, &())).map(|()| 0)?)
        }),
        of_client(("32 calls in flight", 0), client, |client, count| {
            let start = |number| client.start(NEXT, &number);
            pipeline((count, 32), start, |number, call| Ok((call.wait()? != number + 1).into()))
        }),
        Case {
            name: "engine stream",
            bytes: LARGE,
            work: Box::new(|count| stream(world, &data, &spare, count)),
        },
        of_client(("lent argument", LARGE), client, |client, count| {
            let start = |_| client.start_lending(PULL, &(count == 1), data.clone(), ());
            pipeline((count, DEPTH), start, |_, call| Ok(call.wait().0?))
        }),
    ])?;
    Ok((client.and_then(|client| client.backend()).unwrap_or_default(), rows))
}
