"""The database: its schema, migrations, transactions and common queries."""
