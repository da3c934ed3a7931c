# shellcheck shell=bash
# MySQL and MariaDB, each with its own client. These Debian packages start no service.

once mysql conda_package "$TOOLS/mysql" mysql-server=9.6 mysql-client=9.6
PATH=$PATH:/usr/sbin need mariadbd mariadb-server-core
need mariadb mariadb-client-core
need openssl
