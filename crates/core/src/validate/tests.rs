use std::num::NonZeroU32;

use super::*;
use crate::{Start, topic_matches};

fn queue(name: &str, pattern: &str, delivered: Option<&str>) -> Queue {
    let policy = Policy { delivered_topic: delivered.map(Into::into), ..Policy::default() };
    Queue { name: name.into(), topics: vec![pattern.into()], start: Start::Now, policy }
}

#[test]
fn refuses_what_only_a_program_can_write() {
    let field = |change: &dyn Fn(&mut Policy)| {
        let mut queue = queue("q", "t", None);
        change(&mut queue.policy);
        validate(&[queue], &[]).unwrap_err().field
    };
    for rate in [0.0, -1.0, f64::NAN, f64::INFINITY, 1e-300] {
        assert_eq!(field(&|policy| policy.rate = Some(rate)), "rate");
        let limit =
            Limit { name: "l".into(), rate: Some(rate), burst: NonZeroU32::MIN, concurrency: None };
        assert_eq!(validate(&[], &[limit]).unwrap_err().subject, Subject::Limit);
    }
    assert_eq!(field(&|policy| policy.timeout = Duration::MAX), "timeout");
    assert_eq!(field(&|policy| policy.retry.max_backoff = Duration::MAX), "retry.max_backoff");
    let twice = validate(&[queue("q", "a", None), queue("q", "b", None)], &[]);
    assert_eq!(twice.unwrap_err().field, "name");
}

#[test]
fn names_the_loop_and_not_the_way_into_it() {
    let queues = [
        queue("in", "x", Some("a.1")),
        queue("a", "a.*", Some("1.b")),
        queue("b", "*.b", Some("a.2")),
    ];
    let error = validate(&queues, &[]).unwrap_err();
    assert_eq!((error.name.as_str(), error.field), ("a", "delivered_topic"));
    assert!(error.problem.contains(r#": a -> "1.b" -> b -> "a.2" -> a;"#), "{error}");
}

#[test]
fn follows_a_chain_of_5000_queues() {
    let link = |n| queue(&format!("q{n}"), &format!("*.{n}.*"), Some(&format!("s.{}.x", n + 1)));
    let mut queues: Vec<_> = (0..5000).map(link).collect();
    assert_eq!(validate(&queues, &[]), Ok(()));
    queues[4999].policy.dead_letter_topic = Some("s.0.x".into());
    assert!(validate(&queues, &[]).unwrap_err().problem.contains("4990 more -> q0;"));
}

#[test]
fn finds_the_same_loops_as_trying_every_pair() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut word = |letters: &[char]| -> String {
        (0..rng.usize(1..4)).map(|_| letters[rng.usize(..letters.len())]).collect()
    };
    let mut seen = [0, 0];
    for _ in 0..2000 {
        let queues: Vec<_> = (0..5)
            .map(|n| {
                queue(&n.to_string(), &word(&['a', 'b', 'é', '*']), Some(&word(&['a', 'b', 'é'])))
            })
            .collect();
        let feeds = |from: &Queue, to: &Queue| {
            topic_matches(&to.topics[0], from.policy.delivered_topic.as_ref().unwrap())
        };
        // Only a loop lets a message take as many steps as there are queues.
        let mut reached: Vec<_> = queues.iter().collect();
        for _ in &queues {
            reached =
                queues.iter().filter(|to| reached.iter().any(|from| feeds(from, to))).collect();
        }
        assert_eq!(validate(&queues, &[]).is_ok(), reached.is_empty(), "{queues:?}");
        seen[usize::from(reached.is_empty())] += 1;
    }
    assert!(seen.iter().all(|&count| count > 200), "{seen:?}");
}
