//! What fails one call, or one start, and nothing else.

use weftlink::Error;
use weftlink::rpc::{Config, Method, RunOn, Service};

use super::pair;
use super::roles::*;
use crate::harness::{ANY_PORT, Fabric, reserve_address};

#[test]
fn a_bad_call_fails_alone() {
    Fabric::for_each(|fabric| {
        let ((_server, client), reply) = (pair(fabric), &mut Vec::new());
        let bystander = client.start(PARK, &7);
        let over = (1 << 20) + 1;
        assert_fails!(client.call_raw("ad", &[], reply), UnknownMethod, false, "\"ad\"", "add, ");
        assert_fails!(client.call_raw("add", &[2], reply), Invalid, false, "as (i64, i64)");
        assert_fails!(client.call_raw("add", &[2; 3], reply), Invalid, false, "left over");
        assert_fails!(client.call_raw(COPIES[2].name(), &[], reply), Invalid, false);
        assert_fails!(
            client.call(Method::<_, String>::new("add"), &(9, 9)),
            Invalid,
            true,
            "reply"
        );
        assert_fails!(client.call_raw("echo", &vec![0; over], reply), TooLarge, false, "1048577");
        assert_fails!(
            client.send_raw("echo", &vec![0; over]),
            TooLarge,
            false,
            "max_message_bytes"
        );
        assert_fails!(client.call_raw("zeros", b"1048577", reply), TooLarge, true, "its reply");
        assert_fails!(client.call_raw("mute", &[], reply), Failed, true, "no reply");
        for &panic in &PANICS[..3] {
            assert_fails!(client.call(panic, &()), Panicked, true, "on purpose");
        }
        for panic in PANICS.repeat(3) {
            assert_fails!(client.call(panic, &()), Panicked, true, "its handler panicked");
        }
        client.send_raw("ad", &[]).unwrap();
        client.call(UNPARK, &()).unwrap();
        assert_eq!(bystander.wait().unwrap(), 7);
    });
}

#[test]
fn a_client_needs_the_secret_and_a_server_of_its_kind() {
    Fabric::for_each(|fabric| {
        let (_server, client) = pair(fabric);
        let stranger = fabric.client().secret("another secret altogether");
        let error = stranger.rpc_client(client.server()).unwrap_err();
        assert!(error.to_string().contains("WEFTLINK_SECRET is not ours"), "{error}");
        let error =
            fabric.client().lock_client(client.server()).unwrap().object("x", 0).unwrap_err();
        assert!(error.to_string().contains("another kind of server"), "{error}");
        let (_reserved, vacant) = reserve_address();
        assert!(matches!(fabric.client().rpc_client(&vacant), Err(Error::NoConnection { .. })));
        assert_eq!(client.call(ADD, &(1, 2)).unwrap(), 3);
    });
}

#[test]
fn a_server_that_makes_no_sense_does_not_start() {
    Fabric::for_each(|fabric| {
        let start =
            |address: &str, service, config| fabric.server().rpc_server(address, service, &config);
        let one = Service::new().raw("twice", RunOn::Poller, |_| {});
        let first = start(" 127.0.0.1:0\n", one.clone(), Config::new()).unwrap();
        for (started, words) in [
            (start("127.0.0.1", one.clone(), Config::new()), "give host:port"),
            (start(&first.address().to_string(), one.clone(), Config::new()), "in use"),
            (start(ANY_PORT, one.clone(), Config::new().threads(0)), "threads is 0"),
            (
                start(ANY_PORT, one.clone(), Config::new().max_calls_per_client(4097)),
                "from 1 to 4096",
            ),
            (start(ANY_PORT, one.raw("twice", RunOn::Workers, |_| {}), Config::new()), "\"twice\""),
        ] {
            let error = started.unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    });
}
