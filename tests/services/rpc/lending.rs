//! Arguments that pass by reference.

use std::sync::Arc;

use weftlink::SharedBuffer;

use super::roles::*;
use super::{await_count, noise, pair};
use crate::common::scaled;
use crate::harness::{Fabric, block_on};

#[test]
fn a_handler_pulls_and_pushes_just_the_parts_that_it_wants() {
    Fabric::for_each(|fabric| {
        let ((_server, client), whole) = (pair(fabric), scaled(3 << 20, 600_000));
        let input = noise(whole);
        for copy in COPIES {
            for [from, len, to] in [[0, whole, 0], [7, 100, 9], [whole, 0, 0], [1, 400_001, 77]] {
                let (mut output, mut expected) = (vec![1u8; whole], vec![1u8; whole]);
                expected[to..][..len].copy_from_slice(&input[from..][..len]);
                client.call_lending(copy, &[from, len, to], &input, &mut output[..]).unwrap();
                assert!(output == expected, "{copy:?}: {len} bytes");
            }
        }
    });
}

#[test]
fn owned_buffers_come_back_from_calls_in_flight() {
    Fabric::for_each(|fabric| {
        let ((_server, client), len) = (pair(fabric), 500_000);
        let mut input = SharedBuffer::<u8>::zeroed(len + 6).unwrap();
        input.copy_from_slice(&noise(len + 6));
        let input = Arc::new(input);
        let start =
            |at| client.start_lending(COPIES[at % 3], &[at, len, 0], input.clone(), vec![0u8; len]);
        for (at, call) in Vec::from_iter((0..6).map(start)).into_iter().enumerate() {
            let (result, input, output) = if at < 3 { call.wait() } else { block_on(call) };
            result.unwrap();
            assert!(output == input[at..][..len]);
        }
    });
}

#[test]
fn a_range_outside_what_is_lent_fails_in_the_handler() {
    Fabric::for_each(|fabric| {
        let ((_server, client), mut output) = (pair(fabric), vec![1u8; 10]);
        for (range, words) in [
            ([95, 6, 0], "offset 95 lie outside the 100-byte input"),
            ([usize::MAX, 2, 0], "outside the 100-byte input"),
            ([0, 6, 5], "offset 5 lie outside the 10-byte output"),
        ] {
            let result = client.call_lending(COPIES[0], &range, &noise(100), &mut output);
            assert_fails!(result, Failed, true, words);
        }
        assert_fails!(client.call(COPIES[0], &[0, 1, 0]), Failed, true, "the 0-byte input");
        assert_eq!(output, [1; 10]);
    });
}

#[test]
fn nothing_is_written_once_a_call_has_been_cancelled() {
    Fabric::for_each(|fabric| {
        let ((_server, client), len) = (pair(fabric), scaled(2 << 20, 600_000));
        let (input, mut outputs) = (Arc::new(noise(len)), Vec::new());
        // Each is cancelled a few round trips later than the last.
        for trips in 0..scaled(12, 6) {
            let call = client.start_lending(COPIES[2], &[0, len, 0], input.clone(), vec![0u8; len]);
            (0..trips).for_each(|_| _ = client.call(ADD, &(1, 1)));
            let (_, _, mut output) = call.cancel();
            output.fill(9);
            outputs.push(output);
        }
        // A stalled transfer may have cost the connection, and then the next call makes another.
        let mut output = vec![0u8; len];
        client.call_lending(COPIES[2], &[0, len, 0], &input, &mut output).unwrap();
        assert!(output == **input && outputs.iter().all(|output| *output == vec![9; len]));
    });
}

#[test]
fn a_pull_fails_when_its_client_gives_up() {
    Fabric::for_each(|fabric| {
        let (_server, client) = pair(fabric);
        let observer = fabric.client().rpc_client(client.server()).unwrap();
        let call = client.start_lending(COPIES[2], &[0, 100, 0], noise(100), ());
        await_count(&observer, Event::Watching, 1);
        assert_fails!(call.cancel().0, Cancelled, true);
        await_count(&observer, Event::TransferFailed, 1);
    });
}
