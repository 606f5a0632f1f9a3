//! Locks that nobody else wants. Every token has to be above the last.

use std::cell::Cell;

use weftlink::lock::{Config, Lease, Options};

use super::report::Row;
use super::{Bench, of_client, pipeline};
use crate::error::Result;

const OPTIONS: Options = Options::new();
const IN_FLIGHT: u64 = 32;

pub(super) fn measure(bench: &Bench<'_>) -> Result<(String, Vec<Row>)> {
    let folder = tempfile::tempdir()
        .map_err(|cause| weftlink::transport::Error::system("make a temporary folder", cause))?;
    let config = Config::new(folder.path().join("state"));
    let serve = || bench.builder.clone().lock_server(&bench.listen_at, &config);
    let server = (!bench.is_client()).then(serve).transpose()?;
    let address = bench.share(server.as_ref().map(|server| server.address()))?;
    let client = address.map(|address| bench.builder.clone().lock_client(&address)).transpose()?;
    let client = client.as_ref();
    let object = client.map(|client| client.object("count", 0)).transpose()?;

    let names = Vec::from_iter((0..IN_FLIGHT).map(|number| format!("table/{number}")));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let (last_token, mut added) = (Cell::new(0), 0);
    let is_wrong = |lease: &Lease| u64::from(lease.token() <= last_token.replace(lease.token()));
    let rows = bench.measure(vec![
        of_client(("lock and release", 0), client, |client, count| {
            (0..count).try_fold(0, |wrong, _| {
                let lease = client.lock(names[0], &OPTIONS)?;
                Ok(wrong + is_wrong(&lease) + lease.release().map(|()| 0)?)
            })
        }),
        of_client(("lock and drop", 0), client, |client, count| {
            (0..count).map(|_| Ok(is_wrong(&client.lock(names[0], &OPTIONS)?))).sum()
        }),
        of_client(("32 locks in flight", 0), client, |client, count| {
            let start = |number| client.start_lock(names[(number % IN_FLIGHT) as usize], &OPTIONS);
            pipeline((count, IN_FLIGHT), start, |_, request| Ok(is_wrong(&request.wait()?)))
        }),
        of_client(("batch of 32", 0), client, |client, count| {
            (0..count).try_fold(0, |wrong, _| {
                let leases = client.lock_all(&names, &OPTIONS)?;
                let wrong = wrong + leases.iter().map(is_wrong).sum::<u64>();
                Ok(Lease::release_all(leases).map(|()| wrong)?)
            })
        }),
        of_client(("fetch-and-add", 0), object.as_ref(), |object, count| {
            added += count;
            (added - count..added).map(|old| Ok(u64::from(object.fetch_add(1)? != old))).sum()
        }),
    ])?;
    Ok((client.and_then(|client| client.backend(names[0])).unwrap_or_default(), rows))
}
