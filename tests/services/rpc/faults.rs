//! Servers and clients that die, stop, flood, or are many.

use super::roles::*;
use super::{await_count, counted, pair};
use crate::common::{is_long_run, named_backend};
use crate::harness::{
    ANY_PORT, Fabric, Process, block_on, milliseconds, reserve_address, wait_until,
};

#[test]
fn a_client_reconnects_to_a_restarted_server_and_repeats_nothing() {
    Fabric::for_each(|fabric| {
        let (_reserved, address) = reserve_address();
        let start = || {
            Some(Process::start(fabric, &["rpc", "server", &address, "1"]))
                .inspect(|it| _ = it.hear())
        };
        let (mut server, client) = (start(), fabric.client().rpc_client(&address).unwrap());
        for is_async in [false, true] {
            let parked = client.start(PARK, &0);
            await_count(&client, Event::Parked, 1);
            drop(server);
            assert_fails!(parked.wait(), ConnectionLost, true, &address);
            assert_fails!(client.call(NOTE, &()), NoConnection, false, &address);
            assert_fails!(block_on(client.start(NOTE, &())), NoConnection, false);
            server = start();
            let noted =
                if is_async { block_on(client.start(NOTE, &())) } else { client.call(NOTE, &()) };
            assert_eq!((noted.unwrap(), counted(&client, Event::Parked)), (0, 0));
        }
    });
}

#[test]
fn a_stopped_server_is_a_timeout_and_serves_on_when_it_resumes() {
    Fabric::for_each(|fabric| {
        let (server, client) = pair(fabric);
        let (hasty, input, mut output) =
            (client.with_timeout(milliseconds(50)), vec![1u8; 1 << 20], vec![0u8; 1 << 20]);
        server.stop();
        assert_fails!(hasty.call(NOTE, &()), Timeout, true, "waiting for the server");
        assert_fails!(
            hasty.call_lending(COPIES[1], &[0, 1 << 20, 0], &input, &mut output),
            Timeout,
            true
        );
        assert_fails!(hasty.call_raw("echo", &input, &mut Vec::new()), Timeout, true);
        assert_fails!(hasty.send_raw("echo", &input), Timeout, true);
        server.resume();
        assert!(counted(&client, Event::Noted) <= 1 && output == vec![0; 1 << 20]);
    });
}

#[test]
fn a_slow_flooding_or_dead_client_costs_little_and_the_others_carry_on() {
    Fabric::for_each(|fabric| {
        let server = Process::start(fabric, &["rpc", "server", ANY_PORT, "1"]);
        let client = fabric.client().rpc_client(&server.hear()).unwrap();
        let before = server.memory("VmRSS");
        let [sluggard, flooder] = ["sluggard", "flooder"]
            .map(|role| Process::start(fabric, &["rpc", role, client.server()]));
        assert_eq!([sluggard.hear(), flooder.hear()], ["started"; 2]);
        await_count(&client, Event::Watching, 2);
        wait_until(|| counted(&client, Event::BigReply) > 1);
        for number in 0..100 {
            assert_eq!(client.call(ADD, &(number, 1)).unwrap(), number + 1);
        }
        flooder.stop();
        assert_eq!(client.call(ADD, &(1, 1)).unwrap(), 2);
        // The sluggard has asked for 128 MB.
        assert!(counted(&client, Event::BigReply) < 64);
        let grown = server.memory("VmHWM").saturating_sub(before);
        assert!(grown < 64 << 20, "{grown} bytes");

        drop([sluggard, flooder]);
        await_count(&client, Event::TransferFailed, 1);
        await_count(&client, Event::Cancelled, 1);
        wait_until(|| client.call(CLIENTS, &()).unwrap() == 1);
    });
}

/// With `--nocapture`, it prints the memory that the manual gives.
#[test]
fn a_server_holds_a_thousand_clients() {
    Fabric::for_each(|fabric| {
        // Other backends give each client buffers and threads that one host cannot have so many of.
        let each = if named_backend().is_none() {
            100
        } else if is_long_run() {
            10
        } else {
            2
        };
        let server = Process::start(fabric, &["rpc", "server", ANY_PORT, "1"]);
        let client = fabric.client().rpc_client(&server.hear()).unwrap();
        let memory = || ["RssAnon", "RssShmem"].map(|name| server.memory(name));
        let (before, role) = (memory(), ["rpc", "crowd", client.server(), &each.to_string()]);
        let crowds = [(); 10].map(|()| Process::start(fabric, &role));
        crowds.iter().for_each(|crowd| assert_eq!(crowd.hear(), "called"));
        assert_eq!(client.call(CLIENTS, &()).unwrap(), 10 * each + 1);
        let [own, shared] =
            [0, 1].map(|kind| memory()[kind].saturating_sub(before[kind]) / (10 * each));
        println!("each client costs {own} bytes, and {shared} of shared memory");
        assert!(named_backend().is_some() || own + shared < 128 << 10);

        crowds.into_iter().for_each(Process::finish);
        assert_eq!(counted(&client, Event::Noted), 10 * each as u64);
        wait_until(|| client.call(CLIENTS, &()).unwrap() == 1);
    });
}
