//! The brokers' tables.

use std::fs;

use sendoff::config::Config;

use crate::{assert_blames, parse};

const TASKS: &str = "queue = 'projects/p/locations/l/queues/q'\nurl = 'http://127.0.0.1/'";
const TABLES: [(&str, &str, u32); 6] = [
    ("nats", "url = ['nats://u:hunter2@127.0.0.1', 'nats://127.0.0.1:2']", 2048),
    (
        "rabbitmq",
        "url = 'amqp://127.0.0.1'\nexchange = ''\nuser = 'u'\npassword.file = 'secret'",
        2048,
    ),
    ("redis", "url = 'redis://:hunter2@[::1]/3'\ndurability = 'replica'\nmax_length = 9", 2048),
    ("kafka", "brokers = '127.0.0.1:1, 127.0.0.1:2'\nuser = 'u'\npassword.file = 'secret'", 2048),
    (
        "sqs",
        "url = 'http://127.0.0.1/1/q'\nregion = 'r'\naccess_key_id.file = 'secret'\nsecret_access_key.file = 'secret'",
        640,
    ),
    (
        "cloud_tasks",
        "queue = 'projects/p/locations/l/queues/q'\nurl = 'http://127.0.0.1/'\ntoken.file = 'secret'",
        64,
    ),
];

/// The table is on line 4, and its keys start on line 5.
fn file(policy: &str, kind: &str, keys: &str) -> String {
    format!("[queues.q]\ntopics = ['t']\n{policy}\n[queues.q.{kind}]\n{keys}\n")
}

#[test]
fn concurrency_is_higher_unless_it_is_set_or_the_queue_holds() {
    for (kind, keys, usual) in TABLES {
        for (policy, expected) in [("", usual), ("concurrency = 5", 5), ("on_unknown = 'hold'", 64)]
        {
            let config = parse(&file(policy, kind, keys)).unwrap();
            assert_eq!(config.queues[0].queue.policy.concurrency.get(), expected, "{kind}");
        }
    }
}

#[test]
fn destinations_are_made_with_no_runtime_and_show_no_secret() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("secret"), "hunter2\r\n").unwrap();
    for (kind, keys, _) in TABLES {
        let config =
            Config::parse(folder.path().join("sendoff.toml"), &file("", kind, keys)).unwrap();
        let shown = format!("{config:?} {:?}", config.endpoints().unwrap());
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn a_mistake_is_blamed_on_its_line() {
    let tasks = |more: &str| format!("{TASKS}\n{more}");
    for (kind, keys, line, cause) in [
        ("nats", "", 4, "url is missing"),
        ("nats", "url = 'u:hunter2@127.0.0.1'", 5, "no scheme or no host"),
        ("nats", "url = 'amqp://u:hunter2@127.0.0.1'", 5, "nats:// or tls://"),
        ("nats", "url = []", 5, "at least one"),
        (
            "nats",
            "url = 'nats://h'\nsubject = 'a.{key}'",
            6,
            "the placeholders are {id}, {topic}, {tenant}",
        ),
        ("nats", "url = 'nats://h'\nsubject = 'a.>'", 6, "wildcard"),
        ("nats", "url = 'nats://h'\nuser = 'u'", 6, "a user with a password"),
        ("nats", "url = 'nats://h'\ntoken = 'hunter2'", 6, "never written in this file"),
        ("nats", "url = 'nats://h'\nca_file = 'ca.pem'", 6, "not encrypted"),
        ("nats", "url = 'tls://h'\nca_file = 'missing.pem'", 6, "cannot read certificates"),
        ("rabbitmq", "url = 'amqp://h'", 4, "exchange is missing"),
        ("rabbitmq", "url = 'amqp://h'\nexchnage = 'e'", 6, "did you mean \"exchange\""),
        ("redis", "url = 'redis://:hunter2@h/zero'", 5, "a database's number"),
        ("redis", "url = 'redis://h'\npassword.env = 'SENDOFF_TEST_UNSET'", 6, "is not set"),
        ("kafka", "brokers = 'kafka://u:hunter2@h:1'", 5, "write a list like"),
        ("kafka", "brokers = 'h:1'\ntopic = 'a/{topic}'", 6, "a Kafka topic is"),
        ("sqs", "url = 'http://127.0.0.1/1/q'", 4, "region: is needed"),
        ("sqs", "url = 'http://h/1/q'\naccess_key_id.env = 'A'", 4, "give both"),
        ("cloud_tasks", "queue = 'mail'\nurl = 'http://h'", 5, "projects/P/locations/L/queues/Q"),
        ("cloud_tasks", &tasks("dispatch_deadline = '1s'"), 7, "from 15s to 30m"),
        ("cloud_tasks", &tasks("audience = 'a'"), 7, "needs a service_account"),
    ] {
        let error =
            parse(&file("", kind, keys)).and_then(|config| config.endpoints()).expect_err(keys);
        assert_blames(&error, line, cause);
    }
}
