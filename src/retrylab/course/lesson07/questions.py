"""The multiple-choice question of lesson 07."""

from retrylab.grading.exercises.question import Part, question

q_transaction_crash = question(
    "q_transaction_crash",
    {
        "midway": Part(
            prompt="The instance dies between the debit and the credit. What should follow?",
            choices={
                "a": "Send the credit again, in the same session, until an instance takes it.",
                "b": "Open a new session and carry on from the credit.",
                "c": "Open a new session and run the transaction from its start.",
                "d": "Open a new session, pay the debit back, and report a failure.",
            },
            reasons={
                1: "The debit was acknowledged, so the database has it.",
                2: "The debit died with the connection; the price is doing the work again.",
                3: "A numbered statement takes effect once, whichever instance receives it.",
                4: "A new session costs nothing: it picks up the old one's locks and changes.",
            },
            answer=("c", 2),
            feedback={
                "a": "The session was in the memory of the dead process. Every repeat gets a 410.",
                "b": "The new transaction has no debit in it. What would committing it do?",
                "d": "Was the debit ever committed? Look at the balances after the crash.",
                1: "A statement's response confirms that it ran. Only a commit makes it durable.",
                3: "The sequence numbers were stored in the session, and were lost with it.",
                4: "A new session starts from what is committed, and inherits nothing.",
            },
        ),
        "at_commit": Part(
            prompt="The commit was sent, no reply came, and the session is lost. What now?",
            choices={
                "a": "Look for a record that the transaction wrote, and rerun only without one.",
                "b": "Open a new session and run the transaction from its start.",
                "c": "Report that the transfer failed, and let the user decide what to do.",
                "d": "Report that the transfer is done, since every statement succeeded.",
            },
            reasons={
                1: "A transaction is atomic, so running it a second time can do no harm.",
                2: "A database always rolls back when it cannot deliver the commit's reply.",
                3: "Once a commit has been sent, the database will finish it on restart.",
                4: "It may have gone either way; the price of knowing is one more row.",
            },
            answer=("a", 4),
            feedback={
                "b": "If the crash came just after the commit, that moves the money twice.",
                "c": "It may have committed. A user who sees 'failed' will send it again.",
                "d": "The crash may have come just before the commit.",
                1: "Atomic means all or nothing. It does not mean once.",
                2: "The commit is final before its response is sent.",
                3: "A commit that was sent may never have been executed.",
            },
        ),
    },
    lesson="07",
    model_answer=(
        "The open transaction dies with its connection and the database rolls it back, so there "
        "is nothing to resume. The harness can run it all again in a new session, which costs the "
        "work and needs every statement remembered, with its reads made afresh. It can give up "
        "and report, which costs the task. Or it can avoid the problem by sending the whole "
        "transaction as one keyed call, which costs the freedom to think between statements. If "
        "the commit had been sent, the outcome is unknown: only a record written in the same "
        "transaction tells whether to rerun."
    ),
    hints=(
        "Where is an uncommitted change stored, and where is a committed one?",
        "A crash just before a commit and one just after it look the same to the caller.",
        "Run the experiment, and compare the balances for each recovery and each crash point.",
    ),
)
