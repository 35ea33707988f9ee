"""Drivers that connect from C code, bypassing Python's sockets, and so cannot be simulated."""

# Maps each module to the callables that open a connection, or that send on a connection opened
# before the run. Names that the installed version lacks are skipped.
UNSUPPORTED_DRIVERS = {
    "psycopg2.extensions": (
        "connection.__init__ connection.commit connection.__exit__ connection.lobject "
        "cursor.execute cursor.executemany cursor.callproc cursor.copy_from cursor.copy_to "
        "cursor.copy_expert"
    ),
    "MySQLdb._mysql": "connection.__init__ connection.query connection.commit",
    "_mysql_connector": "MySQL.connect MySQL.query MySQL.commit MySQL.stmt_prepare",
    "mariadb": "Connection.__init__ Connection.cursor Connection.commit",
    "pyodbc": (
        "connect Connection.execute Connection.commit Connection.__exit__ Cursor.execute "
        "Cursor.executemany Cursor.commit"
    ),
    "pymssql._mssql": "MSSQLConnection.__init__",
    "pymssql._pymssql": "Connection.commit Cursor.execute Cursor.executemany Cursor.callproc",
    "oracledb": "Connection.__init__ ConnectionPool.__init__ Connection.commit Cursor.execute",
    "cx_Oracle": "Connection.__init__ SessionPool.__init__ Connection.commit Cursor.execute",
    "ibm_db": "connect pconnect exec_immediate execute execute_many commit",
    "adbc_driver_manager": (
        "AdbcDatabase.__init__ AdbcConnection.commit AdbcStatement.execute_query "
        "AdbcStatement.execute_update"
    ),
    "grpc._channel": (
        "Channel.__init__ _UnaryUnaryMultiCallable._prepare _UnaryStreamMultiCallable.__call__ "
        "_SingleThreadedUnaryStreamMultiCallable.__call__ _StreamUnaryMultiCallable._blocking "
        "_StreamUnaryMultiCallable.future _StreamStreamMultiCallable.__call__"
    ),
    "grpc.aio._channel": "Channel.__init__",
    "grpc.aio._call": "Call.__init__",
    "confluent_kafka.cimpl": (
        "Producer.__init__ Consumer.__init__ _AdminClientImpl.__init__ Producer.produce "
        "Producer.produce_batch Consumer.poll Consumer.consume Consumer.commit"
    ),
    "pycurl": "Curl.perform Curl.perform_rb Curl.perform_rs CurlMulti.add_handle",
    "curl_cffi": "Curl.perform AsyncCurl.add_handle",
    "zmq": "Socket.connect",
}
