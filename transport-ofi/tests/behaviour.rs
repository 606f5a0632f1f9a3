//! What the conformance suite cannot know of this backend: stale frames, keys and bad settings.

mod common;

use std::sync::Mutex;

use common::{HEADER, Pair, await_event, eventually, link, open, options};
use weftlink_transport::{
    Access, Backend, Device, ErrorKind, Event, Local, Memory, MemoryKind, Post, SendOptions, Token,
    Usage,
};
use weftlink_transport_ofi::Ofi;

#[test]
fn a_late_frame_does_not_reach_the_next_link_with_its_id() {
    for provider in ["tcp", "shm", "sockets"] {
        let mut pair = Pair::new(provider);
        let (old_out, old_into) = (pair.out, pair.into);
        // The caller has not heard of the disconnect when it sends.
        pair.callee.disconnect(old_into);
        let mut other = open(provider);
        other.connect(pair.callee.address()).unwrap();
        let reused = eventually(|| {
            other.maintain();
            pair.callee.maintain();
            pair.callee
                .poll()
                .map(|event| matches!(event, Event::Accepted { link } if link == old_into))
        });
        assert!(reused, "the test needs the id to be used again");
        let late = pair.caller.send(old_out, &HEADER, b"late", SendOptions::default());
        assert_eq!(late, Ok(Post::Done));
        // Its first message follows the late one, and fails on any other event.
        pair.link();
    }
}

/// A dropped lease or a started call may be the last that its thread does with the transport.
#[test]
fn short_messages_leave_although_their_sender_never_polls() {
    for provider in ["tcp", "shm", "sockets"] {
        let mut pair = Pair::new(provider);
        for number in 0..5 {
            let post = pair.caller.send(pair.out, &HEADER, &[number], SendOptions::default());
            assert_eq!(post, Ok(Post::Done));
        }
        for number in 0..5 {
            let arrived = await_event(&mut *pair.callee, |event| match event {
                Event::Message { payload, .. } => Some(payload.to_vec()),
                _ => None,
            });
            assert_eq!(arrived, [number], "on {provider}");
        }
    }
}

#[test]
fn a_key_works_only_on_its_link_and_while_it_is_registered() {
    for provider in ["tcp", "sockets"] {
        let (mut target, mut source) = ([0u8; 64], [9u8; 64]);
        let mut pair = Pair::new(provider);
        let memory = Memory { address: target.as_mut_ptr(), len: 64, kind: MemoryKind::Host };
        // SAFETY: the memory outlives the transports.
        let region = unsafe { pair.callee.register(&memory, Access::WRITE) }.unwrap();
        let key = pair.callee.export(region, pair.into).unwrap();
        let remote = pair.caller.import(pair.out, &key).unwrap();
        pair.link();
        assert_eq!(pair.caller.import(pair.out, &key).unwrap_err().kind(), ErrorKind::Access);

        pair.callee.deregister(region);
        let local = Local { address: source.as_mut_ptr(), len: 64, region: None };
        // SAFETY: as above.
        let post = unsafe { pair.caller.write(local, remote.id, 0, None, Token(1)) };
        assert_eq!(post, Ok(Post::Pending));
        let result = eventually(|| {
            pair.callee.poll();
            match pair.caller.poll()? {
                Event::Completed { result, .. } => Some(result),
                _ => None,
            }
        });
        assert!(result.unwrap_err().to_string().contains("key"));
        drop(pair);
        assert_eq!(target, [0; 64]);
    }
}

/// Under `ofi_rxm`, their frames hold more receives than are usually posted.
#[test]
fn peers_that_stall_in_mid_transfer_hold_up_no_other() {
    for (provider, peers, len) in [("tcp", 3, 200_000), ("sockets", 1, 60_000), ("shm", 3, 4000)] {
        let mut pair = Pair::new(provider);
        let payload = vec![3; len];
        let mut stalled = Vec::from_iter((0..peers).map(|_| open(provider)));
        let links = Vec::from_iter(stalled.iter_mut().map(|it| link(&mut **it, &mut *pair.callee)));
        for (peer, (out, into)) in stalled.iter_mut().zip(links) {
            for (sender, link) in [(peer, out), (&mut pair.callee, into)] {
                let mut send = || sender.send(link, &HEADER, &payload, SendOptions::default());
                while send().unwrap() != Post::Busy {}
            }
        }
        for _ in 0..20 {
            let mut post = Post::Busy;
            eventually(|| {
                if post == Post::Busy {
                    post = (pair.caller.send(pair.out, &HEADER, &payload, SendOptions::default()))
                        .unwrap();
                }
                pair.caller.poll();
                pair.callee.maintain();
                matches!(pair.callee.poll()?, Event::Message { link, .. } if link == pair.into)
                    .then_some(())
            });
        }
    }
}

#[test]
fn devices_are_one_providers_domains() {
    let mut options = options("tcp");
    let loopback = &Ofi.devices(&options).unwrap()[0];
    assert_eq!((loopback.name.as_str(), &loopback.usage), ("lo", &Usage::AsFallback));
    assert!(loopback.description.contains("provider tcp"), "{loopback:?}");
    let error = Ofi.open(&Device::new("nowhere0", ""), &options).err().unwrap();
    assert!(error.to_string().contains("does not have nowhere0"), "{error}");
    options.settings.set("WEFTLINK_DEVICES", "^lo");
    let error = Ofi.open_preferred(&options).err().unwrap();
    assert!(error.to_string().contains("allows no device"), "{error}");
}

#[test]
fn different_providers_do_not_link() {
    let (mut tcp, shm) = (open("tcp"), open("shm"));
    assert!(!tcp.reaches(shm.address()) && !shm.reaches(tcp.address()));
    let error = tcp.connect(shm.address()).unwrap_err();
    assert!(error.to_string().contains("provider is shm"), "{error}");
}

#[test]
fn a_bad_setting_gives_its_cause_and_the_remedy() {
    for (name, value, cause, remedy) in [
        ("WEFTLINK_OFI_PROVIDER", "pigeon", "PROVIDER=pigeon", "sockets"),
        ("WEFTLINK_OFI_LIBRARY", "/nonexistent/libfabric.so", "/nonexistent", "install it"),
        ("WEFTLINK_OFI_LIBRARY", "libc.so.6", "undefined symbol", "install it"),
    ] {
        let mut options = options("tcp");
        options.settings.set(name, value);
        for error in
            [Ofi.open_preferred(&options).err(), Ofi.devices(&options).err()].map(Option::unwrap)
        {
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            assert!([cause, remedy].iter().all(|part| error.to_string().contains(part)), "{error}");
        }
    }
}

struct Warnings(Mutex<String>);

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        *self.0.lock().unwrap() += &format!("{}\n", record.args());
    }

    fn flush(&self) {}
}

#[test]
fn both_ends_tell_of_a_peer_that_the_shm_provider_has_no_room_for() {
    static WARNINGS: Warnings = Warnings(Mutex::new(String::new()));
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    let mut callee = open("shm");
    let refusal = (0..=256).find_map(|_| {
        let mut caller = open("shm");
        caller.connect(callee.address()).unwrap();
        eventually(|| {
            caller.maintain();
            callee.maintain();
            match (callee.poll(), caller.poll()) {
                (Some(Event::Accepted { .. }), _) => Some(None),
                (_, Some(Event::Closed { cause, .. })) => Some(Some(cause.to_string())),
                _ => None,
            }
        })
    });
    assert!(refusal.as_ref().is_some_and(|it| it.contains("has refused")), "{refusal:?}");
    let warnings = WARNINGS.0.lock().unwrap();
    assert!(warnings.contains("a link was refused: ") && warnings.contains("256"), "{warnings}");
}
