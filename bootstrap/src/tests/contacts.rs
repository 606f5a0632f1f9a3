//! Roots that listen before the others know where.

use std::net::{Ipv4Addr, TcpListener};

use weftlink_transport::settings::Settings;

use super::*;
use crate::{Contact, Reach, RootListener};

fn host(venue: &Venue) -> (Joining, Contact) {
    let listener = RootListener::bind(Reach::ThisHost, &Settings::default()).unwrap();
    let contact = Contact::from_bytes(&listener.contact().to_bytes()).unwrap();
    let job = Job { root: None, ..venue.job(0) };
    (thread::spawn(move || Rendezvous::host(&job, listener, PATIENCE)), contact)
}

fn port(contact: &Contact) -> u16 {
    contact.addresses().next().unwrap().port()
}

#[test]
fn a_contact_leads_past_addresses_that_refuse_stay_silent_or_belong_to_others() {
    let venue = Venue::new(2);
    let (root, contact) = host(&venue);
    assert_eq!(contact.to_string(), format!("127.0.0.1:{}", port(&contact)));
    let at = |last| SocketAddr::from(([127, 0, 0, last], port(&contact)));
    let _silent = TcpListener::bind(at(3)).unwrap();
    let foreign = TcpListener::bind(at(4)).unwrap();
    let foreign = thread::spawn(move || foreign.accept().unwrap().0.write_all(b"SSH-2.0-\r\n"));
    // Its secret is the same, as that of a user's key file is.
    let other_job = Venue { secret: venue.secret.clone(), ..Venue::at(&at(5).to_string(), 2) };
    let other_root = other_job.start(0);
    drop(other_job.dial());

    let ips = [2, 3, 4, 5, 1].map(|last| at(last).ip());
    let contact = Contact::new(contact.tag, port(&contact), ips.into());
    let rank = Rendezvous::join_at(&venue.job(1), &contact, PATIENCE).unwrap();
    assert!(rank.is_on_one_host() && joined(root).local_ip() == Ipv4Addr::LOCALHOST);
    foreign.join().unwrap().unwrap();
    drop([other_job.start(1), other_root].map(joined));
}

#[test]
fn a_wrong_secret_at_a_contact_is_named_and_a_closed_one_is_unreachable() {
    let venue = Venue::new(2);
    let (root, contact) = host(&venue);
    let odd = Job { secret: Secret::random().unwrap(), ..venue.job(1) };
    let error = Rendezvous::join_at(&odd, &contact, PATIENCE).unwrap_err();
    assert_eq!(error, Error::WrongSecret { root: contact.to_string() });
    Rendezvous::join_at(&venue.job(1), &contact, PATIENCE).unwrap();
    joined(root);
    let error = Rendezvous::join_at(&venue.job(1), &contact, BRIEF / 10).unwrap_err();
    assert_says(&error, &format!("cannot reach rank 0 at {contact}: "));
}

#[test]
fn a_search_outlasts_another_jobs_root_and_blames_the_secret_only_in_the_end() {
    let (venue, other_job) = (Venue::new(2), Venue::new(2));
    let other_root = other_job.start(0);
    drop(other_job.dial());
    let ports = other_job.address.port()..=other_job.address.port();
    let error = Rendezvous::search(&venue.job(1), "localhost", ports.clone(), BRIEF).unwrap_err();
    assert_says(&error, "wrong secret: rank 0 at localhost:");

    let job = venue.job(1);
    let rank = thread::spawn(move || Rendezvous::search(&job, "127.0.0.1", ports, PATIENCE));
    thread::sleep(BRIEF / 10);
    drop([other_job.start(1), other_root].map(joined));
    let root = start(Job { root: other_job.job(0).root, ..venue.job(0) }, PATIENCE);
    drop([rank, root].map(joined));
}
